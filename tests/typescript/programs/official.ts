// The official client checks each event against the protocol, and throws at one that is out of place.
import assert from "node:assert/strict";

import { HttpAgent } from "@ag-ui/client";

console.warn = (...words) => assert.fail(words.join(" "));

const threadId = process.argv[2]!;
const headers = { Authorization: `Bearer ${process.env.PERDURE_TOKEN}` };
const open = () => new HttpAgent({ url: `${process.env.CONSOLE_URL}/agui`, headers, threadId });
const shown = (agent: HttpAgent) => agent.messages.map(({ role, content }) => [role, content]);

const agent = open();
agent.addMessage({ id: "first", role: "user", content: threadId });
await agent.runAgent();
const [interrupt] = agent.pendingInterrupts;
const payload = { approved: true, editedArgs: { amount: 30 } };
const resume = [{ interruptId: interrupt!.id, status: "resolved" as const, payload }];
await agent.runAgent(
  { resume },
  {
    onTextMessageContentEvent: ({ event }) =>
      void (event.delta === "Wrong" && console.log("saw the wrong text")),
  },
);

const expected = [
  ["user", threadId],
  ["reasoning", "Hm."],
  ["assistant", "One moment."],
  ["tool", "refunded 30"],
  ["assistant", "Refunded."],
];
assert.deepEqual(shown(agent), expected);
await agent.runAgent({ resume });
await agent.runAgent();
assert.deepEqual(shown(agent), expected);

const reloaded = open();
await reloaded.runAgent();
assert.deepEqual(shown(reloaded), expected);
