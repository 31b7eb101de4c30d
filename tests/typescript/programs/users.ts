// Runs a prompt for a user, finds the session as staff, and erases them.
import assert from "node:assert/strict";

import { Client, ClientError, RefusedError } from "perdure";

const [staff, user] = [new Client(), `Zoë ${process.pid}`];
const about = { context: { plan: "gold" }, labels: { via: "node" }, title: "Mine" };
const { session, text } = await new Client({ user }).send(process.argv[2]!, about);
const [found] = await staff.sessions({ user, labels: about.labels });
assert.deepEqual([found?.id, found?.user?.id, found?.title], [session, user, "Mine"]);
await assert.rejects(new Client({ user: "other" }).queued(session), RefusedError);
assert.throws(() => new Client({ user: undefined }), ClientError);
// An erasure may take much longer than other calls are given.
const { erasure } = await new Client({ silenceMs: 1 }).eraseUser(user);
console.log(text, erasure?.sessions, (await staff.sessions({ user })).length);
