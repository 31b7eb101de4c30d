// A frontend's tools. The second argument says what becomes of the call.
import assert from "node:assert/strict";
import { once } from "node:events";

import { Client, type ClientTool, RefusedError } from "perdure";

const [client, session, mode] = [new Client(), process.argv[2]!, process.argv[3]];
let started = () => {};
const paint: ClientTool<{ colour: string }> = {
  name: "paint",
  parameters: { type: "object", properties: { colour: { type: "string" } }, required: ["colour"] },
  retrySafe: mode === "hang" || mode === "watch",
  async execute({ colour }, { signal, idempotencyKey }) {
    console.log(`painting ${colour}`);
    assert(idempotencyKey);
    started();
    if (mode === "hang" || mode === "cancel") await once(signal, "abort").then(() => console.log("aborted"));
    if (colour === "none") throw new Error("No such colour.");
    return colour === "much" ? "é".repeat(600_000) + "\ud83d" : { colour };
  },
};
const tools = [paint];

if (mode === "watch") {
  await client.whoami(); // A daemon that was never reached is not waited for.
  console.log("connected");
  for await (const _ of client.watch(session, { untilIdle: true, tools }));
} else if (mode === "approve") {
  const asking = [{ name: "refund", execute: (input: object) => input }];
  const { requests } = await client.send(session, { session, tools: asking, until: "waiting" });
  await client.approve(requests![0]!.id);
  console.log((await client.result(session, { tools: asking })).text);
} else if (mode === "cancel") {
  started = () => void client.cancel(session);
  assert.equal((await client.send(session, { session, tools })).stopReason, "aborted");
} else {
  await assert.rejects(client.run(session, { session, tools: [{ ...paint, name: "ask_user" }] }), RefusedError);
  console.log((await client.send(session, { session, tools })).text);
  assert.deepEqual(await client.clientCalls(session), []);
  assert.deepEqual((await client.pools()).map(({ name }) => name), ["billing"]);
  await assert.rejects(client.forgetTool("billing", "none"), RefusedError);
}
