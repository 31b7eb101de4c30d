// Takes a schedule through its whole life.
import assert from "node:assert/strict";

import { Client } from "perdure";

const prompt = process.argv[2]!;
const client = new Client();
const { schedules } = client;

await assert.rejects(schedules.create("leap", prompt, { cron: "61 0 * * *" }), { code: "invalid", message: /minute/ });
await assert.rejects(schedules.create("leap", prompt, { everyS: 1.5 }), { code: "invalid", message: /whole number/ });
const made = await schedules.create("leap", prompt, { cron: "0 0 29 2 *", timezone: "Asia/Tokyo", catchUpS: 0 });
assert.deepEqual([made.status, made.catchUpS, made.nextTimes.length], ["active", 0, 3]);
assert.match(new Date(made.nextTimes[0]! * 1000).toISOString(), /-02-28T15:00:00/);
assert.equal((await schedules.pause("leap")).status, "paused");

const firing = await schedules.trigger("leap", { commandId: "once" });
assert.equal(firing.outcome, "started");
assert.equal((await schedules.trigger("leap", { commandId: "once" })).number, firing.number);
for await (const _ of client.watch(firing.session, { untilIdle: true }));
assert.deepEqual((await schedules.firings("leap")).map((each) => each.runStatus), ["stop"]);

assert.equal((await schedules.resume("leap")).status, "active");
assert.deepEqual((await schedules.list()).map((each) => each.name), ["leap"]);
await schedules.delete("leap");
await assert.rejects(schedules.get("leap"), { code: "not_found" });
