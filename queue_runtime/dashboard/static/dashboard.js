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

// Going Back, a browser puts ticks and text into whatever is now at their place.
addEventListener("pageshow", () => {
  delete dataset.leaving;
  for (const form of document.querySelectorAll("form[autocomplete=off]")) form.reset();
  for (const box of document.querySelectorAll(".tick input")) box.checked = false;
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
  if (target.id !== "select-all") return;
  for (const box of document.querySelectorAll("[name=ids]")) box.checked = target.checked;
});
