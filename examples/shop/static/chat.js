// A chat over AG-UI, with the customer's own JWT. All text goes in as text, never as HTML.

const byId = (id) => document.getElementById(id);
const make = (tag, textContent, more) => Object.assign(document.createElement(tag), { textContent, ...more });
const dollars = (cents) => `$${(cents / 100).toFixed(2)}`;

let thread = new URLSearchParams(location.search).get("conversation");
let account;
let messages = [];
let following = new AbortController();

async function loadAccount() {
  const response = await fetch("/account");
  byId("welcome").hidden = response.ok;
  byId("shop").hidden = byId("account").hidden = !response.ok;
  if (!response.ok) return;
  account = await response.json();
  byId("name").textContent = account.name;
  byId("orders").replaceChildren(...account.orders.map((order) => {
    const refunded = order.refunded_cents ? `, ${dollars(order.refunded_cents)} refunded` : "";
    return make("li", `${order.id}: ${order.item}, ${dollars(order.paid_cents)}${refunded}`);
  }));
  byId("conversations").replaceChildren(...account.conversations.map(({ id, title }) => {
    const item = make("li", "");
    item.append(make("a", title || "Untitled", { href: `?conversation=${encodeURIComponent(id)}` }));
    return item;
  }));
}

async function* events(signal) {
  const response = await fetch(account.agui, {
    method: "POST",
    headers: { Authorization: `Bearer ${account.token}`, "Content-Type": "application/json" },
    body: JSON.stringify({ threadId: thread, runId: crypto.randomUUID(), messages, tools: [], context: [] }),
    signal,
  });
  if (!response.ok) throw new Error((await response.json()).message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

function apply(event) {
  const message = messages.find(({ id }) => id === event.messageId);
  if (event.type === "TEXT_MESSAGE_START" && !message) messages.push({ id: event.messageId, role: event.role, content: "" });
  if (event.type === "TEXT_MESSAGE_CONTENT") message.content += event.delta;
  if (event.type === "MESSAGES_SNAPSHOT") messages = event.messages;
  if (event.type === "RUN_ERROR") throw new Error(event.message);
  byId("messages").replaceChildren(...messages.map((it) => make("p", it.content, { className: it.role })));
}

// With no messages this loads the conversation. The stream stays open while a refund waits for staff.
async function follow() {
  following.abort();
  const { signal } = (following = new AbortController());
  byId("status").textContent = "Working on it. A refund waits until our staff have looked at it.";
  try {
    for await (const event of events(signal)) apply(event);
    await loadAccount();
    if (!signal.aborted) byId("status").textContent = "";
  } catch (error) {
    if (!signal.aborted) byId("status").textContent = `That did not work: ${error.message}`;
  }
}

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = event.target.text.value;
  event.target.reset();
  if (!thread) {
    const response = await fetch("/conversations", { method: "POST" });
    if (!response.ok) return void (byId("status").textContent = "That did not work. Reload the page.");
    thread = (await response.json()).id;
    history.replaceState(null, "", `?conversation=${encodeURIComponent(thread)}`);
  }
  messages.push({ id: crypto.randomUUID(), role: "user", content });
  await follow();
});

await loadAccount();
if (account && thread) await follow();
