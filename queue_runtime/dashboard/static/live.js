// Keeps a page up to date, and says plainly when it is not. Every page also works without this.
import { showLocalTimes } from "./times.js";

const INTERVAL = 2000;
const SILENCE = 6000;
const POINTER_RESTS = 30000;
const PAUSED = "queue-runtime-paused";

const toggle = document.getElementById("live");
const condition = document.getElementById("condition");
const [reason, age, signIn] = condition.children;
const regions = () => [...document.querySelectorAll("[data-live]")];
const awaitsDatabase = document.querySelector("[data-recovers]");

let freshAt = Date.now();
let askedAt = null;
let fault = null;
let pointer = { pressed: false, aims: false, movedAt: 0 };
let withheld = false;

// Why a region must hold still, if it must.
function useOf(region) {
  const selection = getSelection();
  if (!selection.isCollapsed && selection.containsNode(region, true)) return "text is selected";
  if (region.querySelector("[data-typed]")) return "it shows what you typed";
  if (region.querySelector("input:checked")) return "something is ticked";
  const boxes = [...region.querySelectorAll("input:not([type]), textarea")];
  const typing = (box) => box.value !== box.defaultValue || box.matches(":focus, [aria-invalid]");
  if (boxes.some(typing)) return "you fill in a form";
  return region.querySelector(":focus-visible") ? "the keyboard is in it" : null;
}

// What can be clicked, and all that decides where it is. Text alone may change under the pointer.
function layoutOf(region) {
  const parts = region.querySelectorAll("a, form, button, tr, div, p, section, dt, [name=ids]");
  const aim = (part) => ["href", "action", "value"].map((name) => part.getAttribute(name));
  return JSON.stringify([...parts].map((part) => [part.tagName, ...aim(part)]));
}

function show(page) {
  showLocalTimes(page);
  const pairs = regions().map((region) => [region, page.getElementById(region.id)]);
  const free = pairs.filter(([region, fresh]) => fresh && !useOf(region));
  const aiming = pointer.aims && Date.now() - pointer.movedAt < POINTER_RESTS;
  withheld = aiming && free.some(([region, fresh]) => layoutOf(region) !== layoutOf(fresh));
  const leaving = Date.now() - document.body.dataset.leaving < SILENCE;
  if (withheld || pointer.pressed || leaving) return;
  for (const [region, fresh] of free) replace(region, fresh);
  if (free.length === pairs.length) freshAt = Date.now();
}

function replace(region, fresh) {
  for (const details of region.querySelectorAll("details[id]")) {
    fresh.querySelector(`#${details.id}`)?.toggleAttribute("open", details.open);
  }
  if (fresh.isEqualNode(region)) return;
  const scrollers = (root) => [...root.querySelectorAll(".scroll, pre")];
  const offsets = scrollers(region).map((box) => [box.scrollLeft, box.scrollTop]);
  region.replaceWith(fresh);
  scrollers(fresh).forEach((box, index) => box.scrollTo(...(offsets[index] ?? [0, 0])));
}

async function fetchPage() {
  const options = {
    redirect: "manual",
    headers: { "X-Refresh": "1" },
    signal: AbortSignal.timeout(30000),
  };
  try {
    const response = await fetch(location.origin + document.body.dataset.address, options);
    if (response.type === "opaqueredirect" || [401, 403].includes(response.status)) {
      return { fault: { text: "You have been signed out.", signedOut: true } };
    }
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.ok) return { page };
    const cause = page.querySelector("main [role=alert]")?.textContent.replace(/\.?$/, ".");
    return { fault: { text: cause ?? `The server answered with status ${response.status}.` } };
  } catch {
    return { fault: { text: "The dashboard's server cannot be reached." } };
  }
}

async function refresh() {
  if (askedAt || document.hidden || isPaused()) return 0;
  askedAt = Date.now();
  const answer = await fetchPage();
  const took = Date.now() - askedAt;
  askedAt = null;
  fault = answer.fault;
  if (answer.page && awaitsDatabase) location.reload();
  else if (answer.page && !isPaused()) show(answer.page);
  report();
  return fault ? 0 : took;
}

async function keepRefreshing() {
  // A slow page is asked for less often.
  setTimeout(keepRefreshing, Math.max(INTERVAL, 5 * Math.min(await refresh(), 3000)));
}

function isPaused() {
  return !awaitsDatabase && Boolean(sessionStorage.getItem(PAUSED));
}

function status() {
  if (isPaused()) return ["Paused", "Updates are paused."];
  if (fault) return ["Stale", `Not up to date: ${fault.text}`];
  if (askedAt && Date.now() - askedAt > SILENCE) return ["Stale", "The server has not answered."];
  const use = regions().map(useOf).find(Boolean) ?? (withheld && "the pointer is on it");
  return use ? ["Paused", `Paused while ${use}.`] : ["Live", ""];
}

function report() {
  if (awaitsDatabase) return;
  const [label, text] = status();
  const seconds = Math.round((Date.now() - freshAt) / 1000);
  const old = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  // Setting equal text would still have a screen reader say it again.
  const say = (element, words) => element.textContent === words || (element.textContent = words);
  say(toggle, label);
  say(reason, text);
  say(age, `The data is ${old} old.`);
  document.body.dataset.status = label;
  condition.hidden = !text;
  signIn.href = document.body.dataset.address;
  signIn.hidden = !fault?.signedOut;
}

function track(event) {
  const target = event.target.closest?.("main :is(tbody tr, .failure, .actions, a, button)");
  pointer = {
    pressed: event.buttons > 0,
    aims: Boolean(target) && event.pointerType !== "touch",
    movedAt: Date.now(),
  };
}

if (regions().length || awaitsDatabase) {
  toggle.hidden = Boolean(awaitsDatabase);
  toggle.addEventListener("click", () => {
    sessionStorage.setItem(PAUSED, isPaused() ? "" : "yes");
    report();
    refresh();
  });
  for (const name of ["pointermove", "pointerdown", "pointerup", "pointercancel"]) {
    addEventListener(name, track);
  }
  const release = () => (pointer = { ...pointer, pressed: false, aims: false });
  document.documentElement.addEventListener("pointerleave", release);
  addEventListener("contextmenu", () => (pointer.pressed = false));
  for (const name of ["selectionchange", "change", "focusin"]) {
    document.addEventListener(name, report);
  }
  document.addEventListener("visibilitychange", refresh);
  addEventListener("pageshow", ({ persisted }) => persisted && (release(), refresh()));
  setInterval(report, 1000);
  setTimeout(keepRefreshing, INTERVAL);
  report();
}
