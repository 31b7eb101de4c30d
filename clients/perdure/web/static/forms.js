// Sends a form without leaving the page, so that a refusal or an outage loses nothing that was typed.

import { dropUnedited } from "./cards.js";
import { steadily } from "./steady.js";
import { toast } from "./toast.js";

// The command id of each submission that must not apply twice: its fate is not known, or its page is on the way.
const commandIds = new Map();

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  const action = submitter?.getAttribute("formaction") ?? form.getAttribute("action");
  if (!action.startsWith("/do/")) return;
  event.preventDefault();
  if (form.ariaBusy === "true" || (submitter?.dataset.confirm && !confirm(submitter.dataset.confirm))) return;

  const card = form.closest(".card");
  const isEdited = card?.classList.contains("edited") && submitter?.value === "approve";
  const place = form.closest("footer, .dock") ?? form;
  const body = new URLSearchParams(new FormData(form, submitter));
  dropUnedited(body, form);
  steadily(() => place.querySelector(".problem")?.remove());
  form.ariaBusy = "true";
  card?.classList.add("answered");
  const reply = await post(action, body);
  form.ariaBusy = "false";

  if (reply.error) {
    card?.classList.remove("answered");
    if (!form.isConnected) return toast(reply.error);
    const problem = Object.assign(document.createElement("p"), { className: "problem", role: "alert" });
    problem.textContent = reply.error;
    steadily(() => place.append(problem));
  } else if (reply.location) {
    location.assign(reply.location);
  } else if (action === "/do/send") {
    const { text } = form.elements;
    if (text.value.startsWith(body.get("text"))) text.value = text.value.slice(body.get("text").length);
  } else if (form.dataset.done) {
    toast(submitter?.dataset.done ?? (isEdited ? "Your edit was sent" : form.dataset.done));
  }
});

async function post(action, body) {
  const key = `${action}?${body}`;
  if (!commandIds.has(key)) commandIds.set(key, crypto.getRandomValues(new Uint32Array(4)).join("-"));
  body.set("command_id", commandIds.get(key));
  try {
    const response = await fetch(action, { method: "POST", body, headers: { Accept: "application/json" } });
    const isJson = response.headers.get("content-type")?.includes("json");
    const reply = isJson ? await response.json() : { error: `The server refused this (HTTP ${response.status}).` };
    if (response.status < 500 && !reply.location) commandIds.delete(key);
    return reply;
  } catch {
    return { error: "The console is offline, so this may not have arrived. Try again: it applies only once." };
  }
}

addEventListener("pagehide", () => commandIds.clear());
