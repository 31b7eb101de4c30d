// No search passes for complete while the daemon has logs still to read.
import assert from "node:assert/strict";

import { Client } from "perdure";

const [client, filter] = [new Client(), { search: "refund" }];
await assert.rejects(client.approvals(filter), { code: "busy" });
await assert.rejects(client.decisions(), { code: "busy" });
await assert.rejects(client.sessions(filter), { code: "busy" });
assert.equal((await client.sessions({ limit: 1 })).length, 1);
