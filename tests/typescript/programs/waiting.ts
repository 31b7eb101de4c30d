import assert from "node:assert/strict";

import { Client } from "perdure";

const client = new Client();
const session = await client.createSession({
  history: [
    { role: "user", content: process.argv[2]! },
    { role: "assistant", tool_calls: [{ id: "a", function: { name: "deploy", arguments: "{}" } }] },
    { role: "tool", tool_call_id: "a", content: "deployed last week" },
  ],
});
await assert.rejects(client.result(session), /has had no run/);
await assert.rejects(client.createSession({ history: [{ role: "system", content: "a" }] }), /history\[0\]/);

const { stopReason, requests } = await client.send("Refund it.", { session, until: "waiting" });
assert.equal(stopReason, "waiting");
assert.equal(requests?.length, 1);
await client.approve(requests[0]!.id);
assert.equal((await client.result(session, { until: "waiting" })).text, "Done.");
console.log(session);
