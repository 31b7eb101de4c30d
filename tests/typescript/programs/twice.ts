// Connects, waits until the test has muted the connection, and sends input on it.
import { text } from "node:stream/consumers";

import { Client } from "perdure";

const name = process.argv[2]!;
const client = new Client();
await client.approvals();
console.log("connected");
await text(process.stdin);
for await (const item of await client.run(name, { session: name })) {
  if (item.type === "done") console.log(item.text);
}
