// The tab's one event stream. It is the page's own address, and sends the parts of regions that changed.

import { holdPlace, isChanged, showEdit, TEXT_FIELDS, tidy } from "./cards.js";
import { morph } from "./morph.js";
import { notify } from "./notify.js";
import { showTimes } from "./page.js";
import { steadily } from "./steady.js";

const RETRY_MS = 1000;
const SILENCE_MS = 40_000;
const LABELS = { live: "Live", offline: "Offline", connecting: "Connecting" };

const connection = document.getElementById("connection");
const thread = document.querySelector(".thread");
const person = document.querySelector(".account").dataset.person;
const title = document.title;
const inboxes = location.pathname === "/" ? new BroadcastChannel("inbox") : null;
let source, timer, keepsWatch;

function arrive() {
  keepsWatch = Boolean(inboxes);
  inboxes?.postMessage("here");
  connect();
}

function connect() {
  disconnect();
  // A browser allows six connections to a host, so of the tabs out of sight only the last inbox keeps its own.
  if (document.hidden && !keepsWatch) return show("connecting");
  source = new EventSource(location.pathname + location.search);
  source.onerror = retry;
  source.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    if (message.reload || (message.person ?? person) !== person) return disconnect(), location.reload();
    if (message.offline) return retry();
    clearTimeout(timer);
    timer = setTimeout(retry, SILENCE_MS);
    steadily(() => update(message.regions));
    notify(message.notices);
    show("live");
  };
  timer = setTimeout(retry, SILENCE_MS);
}

function disconnect() {
  source?.close();
  clearTimeout(timer);
}

function retry() {
  disconnect();
  show("offline");
  timer = setTimeout(connect, RETRY_MS);
}

function show(state) {
  connection.dataset.state = state;
  connection.textContent = LABELS[state];
  document.getElementById("offline").hidden = state !== "offline";
}

function update(regions) {
  const wasAtEnd = thread?.parentNode.matches(".following") && Math.abs(belowFold()) < 160;
  const height = thread?.offsetHeight;
  for (const [name, change] of Object.entries(regions)) {
    const region = document.getElementById(name);
    if (region) reconcile(region, change);
  }
  tidy();
  showTimes("time:not([title])");
  const waiting = document.getElementById("waiting").textContent;
  document.title = waiting ? `(${waiting}) ${title}` : title;
  if (wasAtEnd && thread.offsetHeight !== height) scrollToEnd();
}

function reconcile(region, { order, html }) {
  const versions = new Map(order);
  for (const part of [...region.children]) {
    if (!versions.has(part.id) && !holdPlace(part)) part.remove();
  }
  // Cards keep the order in which they came, so that a late one never pushes in above another.
  const appends = region.id === "requests";
  let next = region.firstElementChild;
  for (const [id, version] of order) {
    const part = document.getElementById(id) ?? Object.assign(document.createElement("div"), { id });
    if (appends) part.isConnected || region.append(part);
    else if (part === next) next = next.nextElementSibling;
    else region.insertBefore(part, next);
    if (part.dataset.version !== version) redraw(part, html[id], version);
  }
}

// Keeps what the reader had opened, typed or focused. A button whose label has changed loses the focus.
function redraw(part, html, version) {
  part.dataset.version = version;
  if (part.closest("#items, #tasks")) return morph(part, html);
  const all = (selector) => [...part.querySelectorAll(selector)];
  const opened = all("details").map((details) => details.open && labelOf(details));
  const fields = all(`${TEXT_FIELDS}, select`);
  const focused = part.contains(document.activeElement) ? document.activeElement : null;
  part.innerHTML = html;
  all("details").forEach((details, index) => (details.open ||= details.closest(".card") ? opened.includes(labelOf(details)) : opened[index]));
  all(`${TEXT_FIELDS}, select`).forEach((field) => {
    const old = fields.find((each) => keyOf(each) === keyOf(field));
    if (!old) return;
    if (isChanged(old)) field.value = old.value;
    if (old !== focused) return;
    field.focus({ preventScroll: true });
    field.setSelectionRange?.(old.selectionStart, old.selectionEnd);
  });
  showEdit(part);
  const twins = focused && !fields.includes(focused) ? all(focused.tagName) : [];
  twins.find((twin) => twin.href === focused.href && twin.textContent === focused.textContent)?.focus({ preventScroll: true });
}

// A vote can take controls off a card, so its drawers and fields are not told apart by their places.
function labelOf(details) {
  return details.firstElementChild?.textContent || true;
}

function keyOf(field) {
  return `${field.name} ${field.form?.querySelector("[type=hidden][name=choice]")?.value}`;
}

function belowFold() {
  const distance = thread.getBoundingClientRect().bottom - innerHeight;
  return scrollY === 0 ? Math.max(distance, 0) : distance;
}

function scrollToEnd() {
  scrollBy(0, belowFold() + 28);
}

if (thread && belowFold() > 0) scrollToEnd();
inboxes?.addEventListener("message", () => {
  keepsWatch = false;
  if (document.hidden) connect();
});
document.addEventListener("visibilitychange", () => (document.hidden ? keepsWatch || connect() : arrive()));
addEventListener("pagehide", disconnect);
addEventListener("pageshow", ({ persisted }) => persisted && arrive());
arrive();
