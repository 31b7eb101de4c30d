// Watches two sessions through faults of the database. The first ends, and the second loses events.
import assert from "node:assert/strict";

import { Client, LostEventsError } from "perdure";

const client = new Client();

async function follow(session: string, untilIdle: boolean): Promise<number[]> {
  const seqs: number[] = [];
  for await (const item of client.watch(session, { untilIdle })) {
    if ("seq" in item) seqs.push(item.seq);
    if (item.type === (untilIdle ? "toolCallStart" : "done")) console.log(item.type);
  }
  return seqs;
}

console.log(JSON.stringify(await follow(process.argv[2]!, true)));
await new Promise((resolve) => process.stdin.resume().on("end", resolve));
await assert.rejects(follow(process.argv[3]!, false), LostEventsError);
client.close();
