// The tab's one event stream. It is the page's own address, and sends the parts of regions that changed.

import { showTimes } from "./page.js";

const RETRY_MS = 1000;
const SILENCE_MS = 40_000;
const SETTLE_MS = 500;
const LABELS = { live: "Live", offline: "Offline", connecting: "Connecting" };

const connection = document.getElementById("connection");
const thread = document.querySelector(".thread");
const title = document.title;
const inboxes = location.pathname === "/" ? new BroadcastChannel("inbox") : null;
let source, timer, settling, keepsWatch;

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
    if (message.reload) return disconnect(), location.reload();
    if (message.offline) return retry();
    clearTimeout(timer);
    timer = setTimeout(retry, SILENCE_MS);
    update(message.regions);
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
  showTimes("time:not([title])");
  const waiting = document.getElementById("waiting").textContent;
  document.title = waiting ? `(${waiting}) ${title}` : title;
  if (wasAtEnd && thread.offsetHeight !== height) scrollToEnd();
}

function reconcile(region, { order, html }) {
  const versions = new Map(order);
  for (const part of [...region.children].filter((part) => !versions.has(part.id))) {
    part.dispatchEvent(new Event("leaving", { bubbles: true }));
    part.remove();
    if (region.id === "requests") settle(region);
  }
  let next = region.firstElementChild;
  for (const [id, version] of order) {
    const part = document.getElementById(id) ?? Object.assign(document.createElement("div"), { id });
    if (part === next) next = next.nextElementSibling;
    else region.insertBefore(part, next);
    if (part.dataset.version !== version) redraw(part, html[id], version);
  }
}

// Keeps what the reader had opened or focused.
function redraw(part, html, version) {
  const opened = [...part.querySelectorAll("details")].map((details) => details.open);
  const focused = part.contains(document.activeElement) ? document.activeElement : null;
  part.innerHTML = html;
  part.dataset.version = version;
  part.querySelectorAll("details").forEach((details, index) => (details.open ||= opened[index]));
  const twins = focused ? [...part.querySelectorAll(focused.tagName)] : [];
  twins.find((twin) => twin.href === focused.href && twin.name === focused.name)?.focus({ preventScroll: true });
}

// The next card has just moved to where the last one was, perhaps under a pointer that is about to click.
function settle(region) {
  region.classList.add("settling");
  clearTimeout(settling);
  settling = setTimeout(() => region.classList.remove("settling"), SETTLE_MS);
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
