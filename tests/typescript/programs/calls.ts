import assert from "node:assert/strict";

import { Client, RefusedError, UnreachableError } from "perdure";
import type { Session } from "perdure/v1/sessions";

const [name, nobody] = process.argv.slice(2) as [string, string];
const client = new Client({ server: `${nobody},${process.env.PERDURE_SERVER}` });

assert.throws(() => new Client({ server: "http://localhost" }), /HOST:PORT/);
await assert.rejects(new Client({ server: nobody }).approvals(), UnreachableError);
await assert.rejects(new Client({ token: "wrong" }).approvals(), { name: "UnauthenticatedError" });
await assert.rejects(client.run(" "), { name: "RefusedError", code: "invalid", message: /empty/ });
await assert.rejects(Array.fromAsync(client.watch("no-such-session")), { code: "not_found" });
await assert.rejects(Array.fromAsync(client.watch(name, { afterSeq: -1 })), RefusedError);

const run = await client.run(name, { session: name, whole: true });
const lengths: number[] = [];
for await (const item of run) {
  const block = item.type === "message" ? item.message?.content[0]?.kind : undefined;
  if (block?.case === "text") lengths.push(block.value.text.length);
  if (item.type === "approvalRequest") break;
}
assert.deepEqual(lengths, [name.length, 300_000]);

const { session }: { session?: Session } = await client.services.sessions.getSession({ session: name });
assert.equal(session?.status, "waiting", "leaving a stream cancels nothing");
const [request] = await client.approvals({ session: name });
await assert.rejects(client.answer(request!.id, " "), RefusedError);
for (const amount of [NaN, undefined, 2 ** 53, new Set([1])]) {
  await assert.rejects(client.approve(request!.id, { input: { amount } }), /the edit's amount/);
}
for (const slip of [{ amount: 5 }, false, { input: "" }]) {
  await assert.rejects(client.approve(request!.id, slip as never), { code: "invalid" });
}
// A bigint reaches the daemon, which knows the tool's arguments.
await assert.rejects(client.approve(request!.id, { input: { nope: 2n ** 70n } }), /the edit was refused/);
const retraction = await client.steer(name, "STOP, wrong order.");
assert.deepEqual((await client.queued(name)).map((each) => each.seq), [retraction]);
const { earlier, later } = await client.inputs(name, request!.event!.seq);
assert.deepEqual([earlier[0]?.text, later[0]?.text], [name, "STOP, wrong order."]);
assert.ok(await client.withdraw(name, retraction));
assert.deepEqual(await client.queued(name), []);
await assert.rejects(client.rewind(name, 1, { expectedHead: retraction }), { code: "state" });
const denied = await client.deny(request!.id, "No.", { commandId: "mine" });
assert.equal(await client.deny(request!.id, "No.", { commandId: "mine" }), denied);
await assert.rejects(client.approve(request!.id), {
  code: "answered",
  details: { decision: "deny", by: "admin" },
});

const stopping = new AbortController();
const watching = Array.fromAsync(client.watch(name, { signal: stopping.signal }));
await client.steer(name, "Hurry.");
stopping.abort(new Error("enough"));
await assert.rejects(watching, /enough/);

await client.cancel(name, "", { withdraw: true });
assert.deepEqual(await client.queued(name), []);
const cursor = run.cursor;
const rest = (await Array.fromAsync(run)).filter((item) => "seq" in item);
assert.equal(rest[0]?.seq, cursor + 1);
assert.equal(rest.find((item) => item.type === "done")?.reason, "aborted");

client.close();
await assert.rejects(client.approvals(), /closed/);
