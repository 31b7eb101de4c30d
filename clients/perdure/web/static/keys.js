// Keyboard shortcuts. Letters act only on a card that was selected with j or k, and no letter approves:
// "a" offers to, and Ctrl+Enter straight after it does. So text that misses its field answers nothing.

const FIELDS = "input:not([type=range], [type=checkbox]), textarea, select";
const MODIFIERS = ["Shift", "Control", "Meta", "Alt", "AltGraph"];
const TYPING_PAUSE_MS = 1500;
let typedAt = -Infinity;

document.addEventListener("keydown", (event) => {
  const { key, target, ctrlKey, metaKey, altKey } = event;
  const card = target.closest(".request");
  if (event.isComposing || MODIFIERS.includes(key)) return;
  const offered = takeOffer();
  if (key === "Escape") {
    typedAt = -Infinity;
    for (const open of document.querySelectorAll(".menu[open]")) open.open = false;
    for (const open of card?.querySelectorAll(".drawer[open]") ?? []) open.open = false;
    card?.focus();
  } else if (target.matches(FIELDS)) {
    if (submits(event)) {
      event.preventDefault();
      target.form?.requestSubmit(target.form.querySelector("button.primary"));
    } else if (key === "Enter" && target.matches(".argument > :not(textarea)")) {
      event.preventDefault(); // The browser would send the form, which approves the call half edited.
    }
  } else if (key === "Enter") {
    if (offered && (ctrlKey || metaKey) && !event.repeat) offered.click();
    else if ((card || target.matches("button")) && (event.repeat || isTyping())) event.preventDefault();
  } else if (key.length === 1 && !(ctrlKey || metaKey || altKey)) {
    if (!isTyping() && shortcut(event, card)) return event.preventDefault();
    if (key === " " && !isTyping() && target.matches(":not(.request, .request button)")) return;
    onStrayKey(event, card);
  }
});

function submits({ key, target, ctrlKey, metaKey, shiftKey }) {
  const plain = target.matches("[data-enter-submits]") && !shiftKey && matchMedia("(pointer: fine)").matches;
  return key === "Enter" && target.matches("textarea, .drawer *") && (plain || ctrlKey || metaKey);
}

function isTyping() {
  return performance.now() - typedAt < TYPING_PAUSE_MS;
}

// A space would press the button that has the focus, and a later Enter would too.
function onStrayKey(event, card) {
  typedAt = performance.now();
  deselect();
  if (card || event.key === " ") event.preventDefault();
  card?.focus({ preventScroll: true });
}

function shortcut({ key, repeat }, card) {
  if (key === "j" || key === "k") return step(card, key === "j"), true;
  const scope = key === "[" || key === "]" ? document : card?.matches(".card.selected") ? card : null;
  const control = scope?.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (!control) return false;
  if (repeat) return true;
  if (control.matches(FIELDS)) {
    control.focus();
  } else if (control.matches("button")) {
    control.classList.add("offered");
  } else {
    control.click();
  }
  return true;
}

function takeOffer() {
  const button = document.querySelector(".offered");
  button?.classList.remove("offered");
  return button?.closest(".card.selected:focus-within") ? button : null;
}

function step(from, forwards) {
  const all = [...document.querySelectorAll(".request")];
  if (from && !forwards) all.reverse();
  const card = all.slice(all.indexOf(from) + 1).find((each) => each.matches(".card"));
  const chosen = card ?? (from?.matches(".card") ? from : document.querySelector(".card"));
  deselect();
  chosen?.classList.add("selected");
  chosen?.focus({ preventScroll: true });
  chosen?.scrollIntoView({ block: "nearest" });
}

function deselect() {
  takeOffer();
  document.querySelector(".selected")?.classList.remove("selected");
}

document.addEventListener("pointerdown", deselect);

// Opened here and not by default, so that the field has the focus before the next key arrives.
document.addEventListener("click", (event) => {
  const drawer = event.target.closest(".drawer > summary")?.parentNode;
  if (!drawer || drawer.open) return;
  event.preventDefault();
  drawer.open = true;
  drawer.querySelector("textarea, select, input:not([type=hidden])")?.focus();
});

// The selection moves on only after one's own answer: a key meant for one card must not land on another.
document.addEventListener("answered", ({ target }) => {
  if (target.matches(".selected")) step(target, true);
});
