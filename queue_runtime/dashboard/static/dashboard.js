// Forms: confirmations, ticks, and making sure that a form acts once, on what the page shows.
import "./live.js";
import { showLocalTimes } from "./times.js";

const DOUBLE_CLICK = 10000;
const { dataset } = document.body;

showLocalTimes(document);

// A refused form is shown at the address of its action, which a reload would post to again.
if (location.pathname !== dataset.address.split("?")[0]) {
  history.replaceState(null, "", location.origin + dataset.address);
}

const boxes = () => [...document.querySelectorAll("[name=ids]")];
const ticksKey = `queue-runtime-ticks ${dataset.address}`;

function rememberTicks() {
  const ids = boxes().flatMap((box) => (box.checked ? [box.value] : []));
  sessionStorage.setItem(ticksKey, ids.join(" "));
}

function cameBack({ persisted }) {
  const fromConfirmation = document.referrer.split("?")[0].endsWith("/jobs/confirm");
  const [visit] = performance.getEntriesByType("navigation");
  const hasActed = document.querySelector("main > [role=status]");
  return persisted || (!hasActed && (visit?.type !== "navigate" || fromConfirmation));
}

// Going Back, a browser puts ticks and text into whatever is now at their place.
// So they are cleared, and the ticks are given back by id.
addEventListener("pageshow", (event) => {
  delete dataset.leaving;
  for (const form of document.querySelectorAll("form[autocomplete=off]")) form.reset();
  const ids = (cameBack(event) && sessionStorage.getItem(ticksKey)?.split(" ")) || [];
  for (const box of document.querySelectorAll(".tick input")) box.checked = ids.includes(box.value);
  if (boxes().length) rememberTicks();
});

addEventListener("submit", (event) => {
  const form = event.target;
  const question = event.submitter?.dataset.confirm;
  const isRepeat = form.method === "post" && Date.now() - dataset.leaving < DOUBLE_CLICK;
  const isEmpty = form.id === "selected" && !new FormData(form).has("ids");
  if (isRepeat || isEmpty || (question && !confirm(question))) event.preventDefault();
  else dataset.leaving = Date.now();
});

addEventListener("change", ({ target }) => {
  if (!target.closest(".tick")) return;
  if (target.id === "select-all") for (const box of boxes()) box.checked = target.checked;
  rememberTicks();
});
