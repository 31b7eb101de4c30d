// What a request's card does in the page: it keeps an edit in sight, and holds its place once it is closed.

import { steadily } from "./steady.js";
import { toast } from "./toast.js";

const CLOSED_MAX = 50;
const LINGER_MS = 10_000;
export const TEXT_FIELDS = "textarea, input:not([type=hidden])";
const ARGUMENT_FIELDS = ".argument > [name]";
let lingering;

export function isChanged(field) {
  if (field.matches("select")) return !field.selectedOptions[0]?.defaultSelected;
  return field.value !== field.defaultValue;
}

// Every way of approving sends the edit, so it stays on show when its drawer is closed.
// It is made in the fields or as JSON. While one holds a change, the other takes none and is not sent.
export function showEdit(place) {
  const box = place.querySelector(".card [name=arguments]");
  if (!box) return;
  const card = box.closest(".card");
  const fields = [...card.querySelectorAll(ARGUMENT_FIELDS)];
  const changed = fields.filter(isChanged);
  const isEdited = isChanged(box) || changed.length > 0;
  for (const field of fields) field.classList.toggle("changed", changed.includes(field));
  card.querySelector(".arguments")?.toggleAttribute("disabled", isChanged(box));
  box.disabled = !isChanged(box) && changed.length > 0;

  const approve = card.querySelector("[data-edited-label]");
  approve.dataset.label ??= approve.textContent;
  approve.textContent = isEdited ? approve.dataset.editedLabel : approve.dataset.label;
  card.classList.toggle("edited", isEdited);
  const lines = changed.map((field) => `${field.labels[0].textContent}: ${field.selectedOptions?.[0].text ?? field.value}`);
  card.querySelector(".edit-note pre").textContent = isChanged(box) ? box.value : lines.join("\n");
}

// Unedited arguments need not travel back, and may be too large to.
export function dropUnedited(body, form) {
  if (!body.has("unedited")) return;
  const isEdited = form.closest(".card").classList.contains("edited");
  for (const name of [...body.keys()]) {
    if (!isEdited && /^(argument|layout)/.test(name)) body.delete(name);
  }
  if (!body.has("arguments")) body.delete("unedited");
}

// Returns whether `part`, which the server no longer lists, is to stay where it is.
export function holdPlace(part) {
  const card = part.querySelector(".card");
  if (card && !document.hidden) close(card);
  return Boolean(part.querySelector(".closed"));
}

function close(card) {
  const footer = card.querySelector("footer");
  const focused = card.contains(document.activeElement) ? document.activeElement : null;
  const isOwn = card.classList.contains("answered");
  const outcome = Object.assign(document.createElement("p"), { className: "outcome", textContent: "Closed" });
  // Someone may be typing still. Their field keeps the focus, so that the rest of the sentence goes nowhere.
  const field = !isOwn && focused?.matches(TEXT_FIELDS) ? focused : null;

  footer.style.height = `${footer.getBoundingClientRect().height}px`;
  footer.replaceChildren(outcome);
  delete footer.dataset.steady;
  card.classList.replace("card", "closed");
  delete card.parentNode.dataset.version;
  if (field) {
    Object.assign(field, { readOnly: true, ariaLabel: "What you typed, which was not sent" });
    footer.append(field);
  }
  if (focused) (field ?? card).focus({ preventScroll: true });
  if (focused && !isOwn) toast("That request was closed elsewhere");
  if (focused && isOwn) card.dispatchEvent(new Event("answered", { bubbles: true }));
  showOutcome(card, outcome);
}

async function showOutcome(card, element) {
  try {
    const response = await fetch(card.dataset.outcome, { headers: { Accept: "application/json" } });
    const { text, decision, error } = await response.json();
    element.textContent = element.title = text ?? `Closed. ${error}`;
    element.dataset.decision = decision ?? "";
  } catch {
    element.textContent = "Closed. The session’s page says by whom.";
  }
}

// Call after each update. Closed cards go by themselves only when no open one could slide into their place.
export function tidy() {
  const closed = [...document.querySelectorAll(".closed")];
  for (const card of closed.slice(0, -CLOSED_MAX)) card.parentNode.remove();
  if (!closed.length || document.querySelector(".card")) {
    lingering = clearTimeout(lingering);
  } else {
    lingering ??= setTimeout(() => clearClosed(":not(:has(:is(input, textarea):focus))"), LINGER_MS);
  }
}

function clearClosed(condition = "") {
  lingering = clearTimeout(lingering);
  steadily(() => document.querySelectorAll(`.closed${condition}`).forEach((card) => card.parentNode.remove()));
}

document.addEventListener("input", ({ target }) => {
  if (target.name?.startsWith("argument")) steadily(() => showEdit(target.closest(".request")));
});

document.addEventListener("click", ({ target }) => {
  if (target.matches("#clear-closed")) clearClosed();
  if (target.matches("[data-discard]")) {
    const card = target.closest(".card");
    card.querySelector("[name=arguments]").form.reset();
    steadily(() => showEdit(card));
  }
});

document.querySelectorAll(".card").forEach(showEdit);
