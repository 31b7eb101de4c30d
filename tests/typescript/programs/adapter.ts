// Plays niceeval's part.
import assert from "node:assert/strict";

import { hostedAgent } from "perdure/niceeval";

const [name, abandoned] = process.argv.slice(2) as [string, string];
const agent = hostedAgent();
type Turn = Awaited<ReturnType<typeof agent.send>>;

function conversation(index: number, model?: string) {
  const session = { id: undefined as string | undefined, capture: (id: string) => void (session.id = id) };
  return { session, model, attempt: { id: "eval", index }, signal: new AbortController().signal };
}

const requestIn = (turn: Turn) => turn.events.find((event) => event.type === "input.requested")!.request;
const endsIn = (turn: Turn) =>
  turn.events
    .filter((event) => event.type === "operation.finished")
    .map(({ kind, status }) => `${kind} ${status}`);

const ctx = conversation(0);
const respond = (turn: Turn, optionId: string) =>
  agent.send({ text: optionId, responses: [{ requestId: requestIn(turn).id, optionId }] }, ctx);

const first = await agent.send({ text: name }, ctx);
assert.equal(first.status, "waiting");
assert.deepEqual(first.events[0], { type: "message", role: "assistant", text: "On it." });
assert.deepEqual([requestIn(first).action, requestIn(first).input], ["refund", { amount: 1, order: 0, token: "" }]);
assert.deepEqual(endsIn(first), ["tool completed"], "the call that needs nobody ends in this turn");
assert.deepEqual([first.usage.inputTokens, first.usage.cacheReadTokens], [40, 60]);

const second = await respond(first, "deny");
assert.deepEqual(endsIn(second), ["tool rejected"]);
assert.equal(
  second.events.find((event) => event.type === "operation.finished")?.operationId,
  first.events.find((event) => event.type === "operation.started")?.operationId,
);
assert.deepEqual(requestIn(second).options, [{ id: "7" }, { id: "8" }]);

const third = await respond(second, "7");
assert.deepEqual(requestIn(third).input, { amount: 2, order: 0, token: "" });

const fourth = await respond(third, "approve");
assert.equal(fourth.status, "completed");
assert.deepEqual(endsIn(fourth), ["subagent completed", "tool completed"]);
assert.deepEqual(fourth.events.at(-1), { type: "message", role: "assistant", text: "All done." });

const fifth = await agent.send({ text: "More." }, ctx);
assert.deepEqual([fifth.status, fifth.events.map((event) => event.type)], ["failed", ["error"]]);

const rejected = { type: "agent-send-failed", acceptance: "rejected" };
await assert.rejects(agent.send({ text: " " }, ctx), rejected);
await assert.rejects(agent.send({ text: name }, conversation(1, "openai:unheard-of")), rejected);

const left = conversation(2);
assert.equal((await agent.send({ text: abandoned }, left)).status, "waiting");
const other = conversation(3);
const untouched = requestIn(await agent.send({ text: abandoned }, other));
await agent.teardown(conversation(2)); // niceeval gives it a session of its own.
const responses = [{ requestId: untouched.id, text: "Not today." }];
assert.deepEqual(endsIn(await agent.send({ text: "", responses }, other)), ["tool rejected"]);
console.log(left.session.id);
