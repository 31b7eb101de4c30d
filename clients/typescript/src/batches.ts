/** Approving or denying several requests together. */

import { createHash } from "node:crypto";

import { stillNeeded } from "./approvers.js";
import type { Client } from "./client.js";
import { RefusedError } from "./errors.js";

const BATCH_MAX = 100;

export interface BatchOptions {
  allow: boolean;
  /** Why they are denied. Each agent reads it. */
  reason?: string;
  /** With the same id, a batch that is sent again applies once. */
  batchId?: string;
}

/** The answer is event `seq`, unless there was an `obstacle`. `needs` is who has yet to approve. */
export interface Answered {
  id: string;
  seq: number;
  obstacle: string;
  needs: string;
}

/**
 * Answers up to 100 requests in turn. A refusal does not stop the rest. An approval leaves out all but tool
 * calls, and any call whose agent has a message that it had not read.
 */
export async function* answerEach(client: Client, ids: string[], options: BatchOptions): AsyncGenerator<Answered> {
  const { allow, reason, batchId } = options;
  // Or the text "false" would approve them all.
  if (typeof allow !== "boolean") throw new RefusedError("invalid", "allow must be true or false");
  const distinct = new Set(ids);
  if (distinct.size > BATCH_MAX) {
    throw new RefusedError("limit", `${BATCH_MAX} requests can be answered at once, and these are ${distinct.size}`);
  }
  for (const id of distinct) {
    const commandId = batchId && createHash("sha256").update(`${batchId}\0${allow}\0${id}`).digest("hex");
    let result: Partial<Answered>;
    try {
      result = allow ? await approve(client, id, commandId) : { seq: await client.deny(id, reason, { commandId }) };
    } catch (error) {
      if (!(error instanceof RefusedError)) throw error;
      result = { obstacle: error.message };
    }
    yield { id, seq: 0, obstacle: "", needs: "", ...result };
  }
}

async function approve(client: Client, id: string, commandId?: string): Promise<Partial<Answered>> {
  const session = id.slice(0, Math.max(id.lastIndexOf("."), 0));
  const event = session ? (await client.approvals({ session })).find((it) => it.id === id)?.event : undefined;
  // If it is closed, this may be the retry of an answer that arrived, which the daemon can tell.
  if (event) {
    if (event.kind.case !== "approvalRequest") return { obstacle: "it is not a tool call, so answer it alone" };
    const unread = (await client.inputs(session, event.seq)).later.at(-1);
    if (unread) {
      return { obstacle: `${unread.by || "someone"} wrote a message that the agent had not read, so look at it alone` };
    }
  }
  const seq = await client.approve(id, { commandId });
  const { events } = await client.call((to, call) => to.sessions.readLog({ session, afterSeq: seq - 1, limit: 1 }, call));
  const logged = events[0]?.kind;
  return { seq, needs: logged?.case === "vote" ? stillNeeded(logged.value.requirements) : "" };
}
