// Starts a run, and prints each item of its stream.
import { Client } from "perdure";

const name = process.argv[2]!;
for await (const item of await new Client().run(name, { session: name })) {
  console.log(JSON.stringify(item, (_, value) => (typeof value === "bigint" ? Number(value) : value)));
}
