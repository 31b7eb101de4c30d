// An application's page, on the official client alone or on CopilotKit. `paint` runs in the test's hands.
import { HttpAgent } from "@ag-ui/client";
import { CopilotKitCore, ɵInterruptState as InterruptState } from "@copilotkit/core";
import { z } from "zod";

console.warn = (...words) => reportError(new Error(words.join(" ")));

const { kit, url, token, threadId, options } = Object.fromEntries(new URLSearchParams(location.search));
const agent = new HttpAgent({ url, threadId, headers: { Authorization: `Bearer ${token}` } });
const spec = { name: "paint", description: "Paint the page." };

function official() {
  const tools = [{ ...spec, metadata: { perdure: JSON.parse(options) } }];
  return async function run() {
    let pending = [];
    const onRunFinishedEvent = ({ pendingToolCallIds }) => void (pending = pendingToolCallIds ?? []);
    await agent.runAgent({ tools }, { onRunFinishedEvent });
    for (const toolCallId of pending) {
      agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId, content: await paint() });
    }
    if (pending.length) await run();
  };
}

function copilotKit() {
  const tools = [{ ...spec, parameters: z.object({}), handler: () => paint() }];
  const core = new CopilotKitCore({ agents__unsafe_dev_only: { default: agent }, tools });
  core.subscribe({ onError: ({ error }) => reportError(error) });
  window.addContext = (entry) => core.addContext(entry);

  // These two do what its React hooks do: `resolve` of useInterrupt, and `reloadMessages`.
  window.resolve = async (payload) => {
    const state = new InterruptState();
    state.setStandard(agent.pendingInterrupts);
    const { resume, toolResults } = state.resolve(payload);
    for (const result of toolResults) agent.addMessage({ id: crypto.randomUUID(), role: "tool", ...result });
    await core.runAgent({ agent, resume });
  };
  window.regenerate = async () => {
    agent.setMessages(agent.messages.slice(0, agent.messages.findLastIndex((it) => it.role === "user") + 1));
    await core.runAgent({ agent });
  };
  return async () => void (await core.runAgent({ agent }));
}

window.agent = agent;
window.run = kit === "official" ? official() : copilotKit();
window.say = (content) => {
  agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
  return run();
};
window.shown = () => agent.messages.map((it) => it.content || it.toolCalls.map((call) => call.function.name).join());
