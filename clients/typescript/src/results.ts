/** How a run ended, for a caller who wants no stream. */

import { ClientError } from "./errors.js";
import type { StoredEvent } from "./events.js";
import type { PendingRequest } from "./gen/perdure/v1/approvals_pb.js";
import type { Usage } from "./gen/perdure/v1/events_pb.js";
import type { SessionWait } from "./gen/perdure/v1/sessions_pb.js";
import { parseExactly } from "./json.js";
import type { EventStream } from "./stream.js";

export interface RunResult<Output = unknown> {
  session: string;
  text: string;
  usage?: Usage;
  /** "stop" (it answered), "aborted", "max_turns" or "error", or "waiting" for a run that is still open. */
  stopReason: string;
  error: string;
  /** The parsed answer, if it had to fit a schema and the run reached one. A very large integer is a bigint. */
  output?: Output;
  /** What a run that is "waiting" needs from people, and the sleeps, signals and callbacks that it waits for. */
  requests?: PendingRequest[];
  waits?: SessionWait[];
}

/** It is undefined if no run ends or waits in the stream. */
export async function resultOf<Output>(
  stream: EventStream,
  hasSchema: boolean,
  unlessRewound = false,
): Promise<RunResult<Output> | undefined> {
  const { session } = stream;
  let done: Extract<StoredEvent, { type: "done" }> | undefined;
  for await (const event of stream) {
    if (event.type === "done") done = event;
    if (event.type === "forked" || (unlessRewound && event.type === "rewound")) done = undefined;
    // Input from someone else may start a later run, with no schema.
    if (done && hasSchema) break;
  }
  if (stream.waiting) {
    const { usage, waits } = stream.waiting;
    return { session, text: "", usage, stopReason: "waiting", error: "", requests: stream.waiting.requests, waits };
  }
  if (!done) return undefined;
  const { text, usage, reason, error, typed } = done;
  if (hasSchema && reason === "stop" && !typed) {
    throw new ClientError(`The daemon did not hold the answer in ${session} to its schema. Upgrade it.`);
  }
  const output = typed ? (parseExactly(text) as Output) : undefined;
  return { session, text, usage, stopReason: reason, error, output };
}
