// Keyboard shortcuts. The selected card is the one with the focus, and none is until a person picks one.

const FIELDS = "input:not([type=range], [type=checkbox]), textarea, select";

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const card = target.closest(".card");
  if (event.isComposing) return;
  if (key === "Escape") {
    for (const open of document.querySelectorAll(".menu[open]")) open.open = false;
    for (const open of card?.querySelectorAll(".drawer[open]") ?? []) open.open = false;
    card?.focus();
  } else if (target.matches(FIELDS)) {
    if (submits(event)) {
      event.preventDefault();
      target.form.requestSubmit(target.form.querySelector("button.primary"));
    }
  } else if (!(event.ctrlKey || event.metaKey || event.altKey) && shortcut(event, card)) {
    event.preventDefault();
  }
});

function submits({ key, target, ctrlKey, metaKey, shiftKey }) {
  const plain = target.matches("[data-enter-submits]") && !shiftKey && matchMedia("(pointer: fine)").matches;
  return key === "Enter" && target.matches("textarea") && (plain || ctrlKey || metaKey);
}

function shortcut({ key, repeat }, card) {
  if (key === "j" || key === "k") {
    const cards = [...document.querySelectorAll(".card")];
    return select(cards[card ? cards.indexOf(card) + (key === "j" ? 1 : -1) : 0]);
  }
  const scope = key === "[" || key === "]" ? document : card;
  const control = scope?.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (!control || repeat || getComputedStyle(control).pointerEvents === "none") return false;
  if (control.matches(FIELDS)) {
    control.focus();
  } else {
    control.click();
  }
  return true;
}

function select(card) {
  card?.focus({ preventScroll: true });
  card?.scrollIntoView({ block: "nearest" });
  return Boolean(card);
}

// Opened here and not by default, so that the field has the focus before the next key arrives.
document.addEventListener("click", (event) => {
  const drawer = event.target.closest(".drawer > summary")?.parentNode;
  if (!drawer || drawer.open) return;
  event.preventDefault();
  drawer.open = true;
  drawer.querySelector("textarea, input:not([type=hidden])")?.focus();
});

// The selection moves on only after one's own answer: a key meant for one card must not land on another.
document.addEventListener("leaving", ({ target }) => {
  if (target.querySelector(".card.answered:focus-within")) select(target.nextElementSibling?.querySelector(".card"));
});
