// Sends a form without leaving the page, so that a refusal or an outage loses nothing that was typed.

const TOAST_MS = 3000;
const unsettled = new Map(); // The command id of each submission whose fate is not known, so a retry applies once.
let toastTimer;

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  const action = submitter?.getAttribute("formaction") ?? form.getAttribute("action");
  if (!action.startsWith("/do/")) return;
  event.preventDefault();
  if (form.ariaBusy === "true" || (submitter?.dataset.confirm && !confirm(submitter.dataset.confirm))) return;

  const card = form.closest(".card");
  const place = form.closest("footer, .dock") ?? form;
  const body = new URLSearchParams(new FormData(form, submitter));
  place.querySelector(".problem")?.remove();
  form.ariaBusy = "true";
  card?.classList.add("answered");
  const reply = await post(action, body);
  form.ariaBusy = "false";

  if (reply.error) {
    card?.classList.remove("answered");
    if (!place.isConnected) return toast(reply.error);
    const problem = Object.assign(document.createElement("p"), { className: "problem", role: "alert" });
    problem.textContent = reply.error;
    place.append(problem);
  } else if (reply.location) {
    location.assign(reply.location);
  } else if (action === "/do/send") {
    const { text } = form.elements;
    if (text.value.startsWith(body.get("text"))) text.value = text.value.slice(body.get("text").length);
  } else if (form.dataset.done) {
    toast(form.dataset.done);
  }
});

async function post(action, body) {
  const key = `${action}?${body}`;
  if (!unsettled.has(key)) unsettled.set(key, crypto.getRandomValues(new Uint32Array(4)).join("-"));
  body.set("command_id", unsettled.get(key));
  try {
    const response = await fetch(action, { method: "POST", body, headers: { Accept: "application/json" } });
    if (response.status < 500) unsettled.delete(key);
    const isJson = response.headers.get("content-type")?.includes("json");
    return isJson ? await response.json() : { error: `The server refused this (HTTP ${response.status}).` };
  } catch {
    return { error: "The console is offline, so this may not have arrived. Try again: it applies only once." };
  }
}

function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.textContent = ""), TOAST_MS);
}

document.addEventListener("leaving", ({ target }) => {
  if (target.querySelector(".card:focus-within:not(.answered)")) toast("That request was closed elsewhere");
});
