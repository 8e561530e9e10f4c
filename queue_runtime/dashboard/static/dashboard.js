// Live updates, confirmations and row selection. Every page also works without this file.
"use strict";

const INTERVAL = 2000;
const PAUSED = "queue-runtime-paused";
const toggle = document.getElementById("live");
let pressing = false;
let leaving = false;

function inUse(region) {
  const selection = getSelection();
  return (
    pressing ||
    leaving ||
    region.querySelector("input:focus, input:checked, :focus-visible") ||
    [...region.querySelectorAll("input[type=number]")].some((input) => input.value) ||
    (!selection.isCollapsed && selection.containsNode(region, true))
  );
}

function update(region, fresh) {
  for (const details of region.querySelectorAll("details[id]")) {
    fresh.querySelector(`#${details.id}`)?.toggleAttribute("open", details.open);
  }
  if (fresh.isEqualNode(region)) return;
  const scrollers = (root) => [...root.querySelectorAll(".scroll, pre")];
  const offsets = scrollers(region).map((box) => [box.scrollLeft, box.scrollTop]);
  region.replaceWith(fresh);
  scrollers(fresh).forEach((box, index) => box.scrollTo(...(offsets[index] ?? [0, 0])));
}

function showStatus(status) {
  toggle.textContent = status;
  toggle.dataset.status = status;
}

async function refresh() {
  const started = performance.now();
  if (!document.hidden && !sessionStorage.getItem(PAUSED)) {
    const page = await fetchPage();
    if (!sessionStorage.getItem(PAUSED)) {
      showStatus(page ? "Live" : "Stale");
      for (const region of document.querySelectorAll("[data-live]")) {
        const fresh = page?.getElementById(region.id);
        if (fresh && !inUse(region)) update(region, fresh);
      }
    }
  }
  // A slow page is asked for less often.
  setTimeout(refresh, Math.max(INTERVAL, 10 * Math.min(performance.now() - started, 3000)));
}

async function fetchPage() {
  try {
    const options = { redirect: "error", signal: AbortSignal.timeout(30000) };
    const response = await fetch(location.origin + location.pathname + location.search, options);
    return response.ok ? new DOMParser().parseFromString(await response.text(), "text/html") : null;
  } catch {
    return null;
  }
}

if (document.querySelector("[data-live]")) {
  toggle.hidden = false;
  showStatus(sessionStorage.getItem(PAUSED) ? "Paused" : "Live");
  toggle.addEventListener("click", () => {
    const pause = !sessionStorage.getItem(PAUSED);
    sessionStorage.setItem(PAUSED, pause ? "yes" : "");
    showStatus(pause ? "Paused" : "Live");
  });
  setTimeout(refresh, INTERVAL);
}

addEventListener("pointerdown", () => (pressing = true));
for (const name of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(name, () => (pressing = false));
}
addEventListener("pageshow", () => (leaving = false));

addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  const nothingSelected = event.target.id === "selected" && !new FormData(event.target).has("ids");
  if (nothingSelected || (question && !confirm(question))) event.preventDefault();
  else leaving = true;
});

addEventListener("change", ({ target }) => {
  if (target.id !== "select-all") return;
  for (const box of document.querySelectorAll("input[form=selected]")) box.checked = target.checked;
});
