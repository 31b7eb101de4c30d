// A click must act on what was there when the person aimed. These guard controls that an update has moved.

import { toast } from "./toast.js";

const GROUPS = "[data-steady]";
const SETTLE_MS = 700;
const NUDGE_PX = 12;
const timers = new WeakMap();
let pointer = null;

// Runs `change`. Controls that it adds or moves take no click for a moment, and one that it puts under a
// resting pointer refuses the first click, however late that comes.
export function steadily(change) {
  const tops = new Map([...document.querySelectorAll(GROUPS)].map((group) => [group, topOf(group)]));
  const aimedAt = buttonUnderPointer();
  change();
  for (const group of document.querySelectorAll(GROUPS)) {
    if (!tops.has(group) || Math.abs(topOf(group) - tops.get(group)) > NUDGE_PX) settle(group);
  }
  const arrived = buttonUnderPointer();
  if (arrived !== aimedAt) arrived?.classList.add("slid");
}

function settle(group) {
  group.classList.add("settling");
  clearTimeout(timers.get(group));
  timers.set(group, setTimeout(() => group.classList.remove("settling"), SETTLE_MS));
}

function topOf(element) {
  return element.getBoundingClientRect().top;
}

function isUnderPointer(element) {
  const { left, right, top, bottom } = element.getBoundingClientRect();
  return pointer !== null && left <= pointer.x && pointer.x <= right && top <= pointer.y && pointer.y <= bottom;
}

function buttonUnderPointer() {
  const group = [...document.querySelectorAll(GROUPS)].find(isUnderPointer);
  return [...(group?.querySelectorAll("button") ?? [])].find(isUnderPointer);
}

document.addEventListener("pointermove", ({ pointerType, clientX: x, clientY: y }) => {
  pointer = pointerType === "touch" ? null : { x, y };
  for (const button of document.querySelectorAll(".slid")) button.classList.toggle("slid", isUnderPointer(button));
});

document.addEventListener(
  "click",
  (event) => {
    const button = event.target.closest("button");
    if (!button || !event.detail) return;
    // The second half of a double click may land on another button, or on the next page.
    if (event.detail > 1) return event.preventDefault();
    if (button.classList.contains("slid")) {
      event.preventDefault();
      button.classList.remove("slid");
      toast("That button moved under your pointer. Check it, then click again");
    }
  },
  { capture: true },
);

document.querySelectorAll(GROUPS).forEach(settle);
