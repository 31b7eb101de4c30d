/** How a run ended, for a caller who wants no stream. */

import { ClientError } from "./errors.js";
import type { StoredEvent } from "./events.js";
import type { Usage } from "./gen/perdure/v1/events_pb.js";
import type { EventStream } from "./stream.js";

export interface RunResult<Output = unknown> {
  session: string;
  text: string;
  usage?: Usage;
  /** "stop" (it answered), "aborted", "max_turns" or "error". */
  stopReason: string;
  error: string;
  /** The parsed answer, if it had to fit a schema and the run reached one. */
  output?: Output;
}

export async function resultOf<Output>(stream: EventStream, hasSchema: boolean): Promise<RunResult<Output>> {
  const { session } = stream;
  let done: Extract<StoredEvent, { type: "done" }> | undefined;
  for await (const event of stream) {
    if (event.type === "done") done = event;
    // Input from someone else may start a later run, with no schema.
    if (done && hasSchema) break;
  }
  if (!done) throw new ClientError(`The stream of ${session} ended before its run did. Read its log.`);
  const { text, usage, reason, error, typed } = done;
  if (hasSchema && reason === "stop" && !typed) {
    throw new ClientError(`The daemon did not hold the answer in ${session} to its schema. Upgrade it.`);
  }
  return { session, text, usage, stopReason: reason, error, output: typed ? JSON.parse(text) : undefined };
}
