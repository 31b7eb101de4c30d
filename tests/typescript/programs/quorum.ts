// Approves what waits in a session, and prints where that leaves it.
import assert from "node:assert/strict";

import { Client, RefusedError, stillNeeded, whyNotApprove } from "perdure";

const [client, session] = [new Client(), process.argv[2]];
const token = await client.whoami();
const [request] = await client.approvals({ session });
assert(request);
if (whyNotApprove(request, token)) await assert.rejects(client.approve(request.id), RefusedError);
else await client.approve(request.id);
const [after] = await client.approvals({ session });
console.log(after ? stillNeeded(after.requirements) : "closed");
