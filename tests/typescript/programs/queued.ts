// Prints the id and status of each queued session.
import { Client } from "perdure";

const { sessions } = await new Client().call((to, options) => to.sessions.listSessions({ status: "queued" }, options));
for (const session of sessions) console.log(session.id, session.status);
