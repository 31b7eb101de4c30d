// Scores a session's reply, and prints that and the usage of its label.
import { Client } from "perdure";

const [client, session] = [new Client(), process.argv[2]!];
await client.feedback(session, 0, { comment: "Curt." });
const [rating] = await client.ratings({ session, maxScore: 0 });
const row = (await client.usage({ by: "label:case" })).rows.find((it) => it.key === session)!;
console.log(rating?.score, rating?.comment, Number(row.unpricedCalls), row.costUsd);
