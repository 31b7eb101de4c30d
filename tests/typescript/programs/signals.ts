// Sees what a session waits for, and sends it that signal.
import assert from "node:assert/strict";

import { Client, type SignalOptions } from "perdure";

const session = process.argv[2]!;
const client = new Client();
const once: SignalOptions = { commandId: "once" };
const outcomes: string[] = [];

for await (const event of await client.run(session, { session })) {
  if (event.type === "waitStarted") {
    const [wait] = await client.waits(session);
    assert.deepEqual([wait?.kind, wait?.topic], ["signal", "paid"]);
    assert.ok(Math.abs(wait!.deadline! - event.deadline!) < 0.001);

    await assert.rejects(client.signal(session, " paid"), { code: "invalid", message: /a topic is/ });
    await assert.rejects(client.signal(session, "paid", "x".repeat(70_000)), { code: "limit" });
    await assert.rejects(client.signal(session, "paid", { cents: NaN }), { code: "invalid" });
    const seq = await client.signal(session, "paid", { cents: 5 }, once);
    assert.equal(await client.signal(session, "paid", "again", once), seq);
  }
  if (event.type === "waitEnded") outcomes.push(event.outcome);
  if (event.type === "toolResult") assert.match(event.content, /\{"cents":5\}/);
}
assert.deepEqual([outcomes, await client.waits(session)], [["signalled"], []]);
