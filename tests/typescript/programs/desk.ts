// Finds the four requests that hold a number, answers them together, and finds them again in the record.
import assert from "node:assert/strict";

import { type Answered, answerEach, type BatchOptions, Client } from "perdure";

const [client, search] = [new Client(), process.argv[2]!];

async function answer(ids: string[], options: BatchOptions): Promise<Answered[]> {
  const answers = [];
  for await (const each of answerEach(client, ids, options)) answers.push(each);
  return answers;
}

const requests = await client.approvals({ search, tool: "refund", askedAfter: 1 });
const ids = requests.map((it) => it.id);
const [large, small, stopped, other] = ids as [string, string, string, string];
assert.equal(ids.length, 4);
assert.deepEqual(await client.approvals({ search, askedBefore: 1 }), []);
await client.steer(requests[2]!.session, "STOP, wrong parcel");

const batch = { allow: true, batchId: search };
const approved = await answer([large, small, small, stopped, "nonsense"], batch);
assert.deepEqual(
  approved.map((it) => [it.id, it.seq > 0, it.needs]),
  [[large, true, "1 more from finance"], [small, true, ""], [stopped, false, ""], ["nonsense", false, ""]],
);
assert.match(approved[2]!.obstacle, /had not read/);
assert.deepEqual(await answer([large, small], batch), approved.slice(0, 2));
await assert.rejects(answer(ids, { allow: "false" as never }), { code: "invalid" });

const mineFirst = await client.approvals({ search, answerableFirst: true });
assert.deepEqual(mineFirst.map((it) => it.id), [stopped, other, large]);
await answer([stopped, other], { allow: false, reason: "Duplicates" });

const record = await client.decisions({ search, by: "ann" });
assert.deepEqual(record.map((it) => [it.id, it.decision]), [[other, "deny"], [stopped, "deny"], [small, "allow"]]);
assert.deepEqual((await client.decisions({ search: `duplicates ${search}`, limit: 1 })).map((it) => it.id), [other]);
await assert.rejects(client.decisions({ limit: NaN }), { code: "invalid" });

const sessions = await client.sessions({ search: "parcel stop" });
assert.deepEqual(sessions.map((it) => it.id), [requests[2]!.session]);
