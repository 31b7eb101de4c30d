// Sends a document and a schema, and fetches what the agent wrote.
import assert from "node:assert/strict";

import { Client, RefusedError } from "perdure";

const [client, session] = [new Client(), process.argv[2]!];
const input = { text: `${session} `, documents: [{ name: "a.txt", data: Buffer.from("Five.") }] };
await assert.rejects(client.send(input, { session, outputSchema: { type: "objet" } }), RefusedError);
const result = await client.send<{ total: number }>(input, { session, outputSchema: { type: "object" } });
assert.deepEqual(result.output, { total: 5, order: 9007199254740993n });
const { files } = await client.files(session, { all: true });
const content = Buffer.from(await client.readFile(session, "b.md")).toString();
assert.match(Buffer.from(await client.patch(session)).toString(), /^diff --git a\/b.md .*\+Hello\n/s);
assert.equal((await client.patch(session, { exclude: ["*.md"] })).length, 0);
console.log(result.output?.total, files.map((file) => file.path).join(), content);
