/** A session's frames as events: each once and in order, however often the connection breaks. */

import { setTimeout as sleep } from "node:timers/promises";

import { fromBinary } from "@bufbuild/protobuf";

import type { Connection } from "./connection.js";
import { RefusedError } from "./errors.js";
import { type Delta, type StreamItem, toStoredEvent } from "./events.js";
import type { PendingRequest } from "./gen/perdure/v1/approvals_pb.js";
import { type Delta as WireDelta, type Event, EventSchema } from "./gen/perdure/v1/events_pb.js";
import type { Waiting } from "./gen/perdure/v1/runs_pb.js";
import { type ClientTool, Frontend } from "./tools.js";

export interface WatchOptions {
  /** The last event that you have. By default the stream begins with the first. */
  afterSeq?: number;
  /** End once no run is open. Otherwise the stream never ends by itself. */
  untilIdle?: boolean;
  /** "waiting" ends it then too, and also once the run can only wait. The stream's `waiting` says for what. */
  until?: "done" | "waiting";
  /** Fetch large events in full. Otherwise they are previews, and have `fullBytes` set. */
  whole?: boolean;
  /** While the stream is being read, run the calls of those of the session's client tools that are among these. */
  tools?: ClientTool[];
  /** Ends the stream, never the run. */
  signal?: AbortSignal;
}

/** Leaving a loop over it frees the stream and cancels nothing. Another loop carries on from `cursor`. */
export class EventStream implements AsyncIterable<StreamItem> {
  /** What the run waits for, if the stream has ended because it can only wait. */
  waiting?: Waiting;
  readonly #connection: Connection;
  readonly #options: WatchOptions;
  readonly #textSeen = new Map<string, { callSeq: number; length: number }>();
  #nested: PendingRequest[] = [];
  #cursor: number;
  #cursorTime = 0; // By which a daemon tells whether the log still has that event.

  constructor(
    connection: Connection,
    readonly session: string,
    options: WatchOptions,
  ) {
    this.#connection = connection;
    this.#options = options;
    this.#cursor = options.afterSeq ?? 0;
  }

  /** The last stored event that was yielded. */
  get cursor(): number {
    return this.#cursor;
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<StreamItem> {
    const { tools, signal } = this.#options;
    if (!tools?.length) return yield* this.#items(signal);
    const frontend = new Frontend(this.#connection, this.session, tools);
    try {
      yield* this.#items(AbortSignal.any([frontend.start(), ...(signal ? [signal] : [])]));
    } finally {
      await frontend.stop();
    }
  }

  async *#items(signal?: AbortSignal): AsyncGenerator<StreamItem> {
    const { untilIdle, whole } = this.#options;
    const untilWaiting = endsAtAWait(this.#options.until);
    let isNewStream = true;
    while (true) {
      const responses = this.#connection.stream((to, options) => {
        isNewStream = true;
        const after = { afterSeq: this.#cursor, afterTime: this.#cursorTime };
        return to.runs.watch({ session: this.session, ...after, untilIdle, untilWaiting }, options);
      }, signal);
      for await (const { frame } of responses) {
        for (const preview of frame?.events ?? []) {
          const event = whole ? await readWhole(this.#connection, this.session, preview, signal) : preview;
          this.#cursor = event.seq;
          this.#cursorTime = preview.time;
          yield toStoredEvent(event);
        }
        const delta = frame?.delta && this.#unseen(frame.delta);
        if (delta) yield delta;
        // A new stream says nothing of nested requests that closed while there was none.
        if (frame?.nested || (isNewStream && this.#nested.length)) {
          this.#nested = frame?.nested?.requests ?? [];
          yield { type: "nestedRequests", requests: this.#nested };
        }
        isNewStream = false;
        this.waiting = frame?.waiting;
      }
      if (untilIdle || untilWaiting) return;
      await sleep(250); // An endless stream has broken even if it ends cleanly.
    }
  }

  /** A new stream repeats the text so far. Offsets count code points, which `length` does not. */
  #unseen({ kind }: WireDelta): Delta | undefined {
    if (!kind.case) return undefined;
    const { text, callSeq, offset } = kind.value;
    const seen = this.#textSeen.get(kind.case);
    const length = seen?.callSeq === callSeq ? seen.length : 0;
    const fresh = offset <= length ? [...text].slice(length - offset) : [];
    if (!fresh.length) return undefined;
    this.#textSeen.set(kind.case, { callSeq, length: length + fresh.length });
    return { type: kind.case, ...kind.value, text: fresh.join(""), offset: length } as Delta;
  }
}

export function endsAtAWait(until: WatchOptions["until"] = "done"): boolean {
  if (until !== "done" && until !== "waiting") {
    throw new RefusedError("invalid", `until is "done" or "waiting", not ${until}`);
  }
  return until === "waiting";
}

export async function readWhole(
  connection: Connection,
  session: string,
  event: Event,
  signal?: AbortSignal,
): Promise<Event> {
  if (!event.fullBytes) return event;
  const chunks = await connection.call(
    (to, options) => Array.fromAsync(to.sessions.readEvent({ session, seq: event.seq }, options)),
    signal,
  );
  return fromBinary(EventSchema, Buffer.concat(chunks.map(({ chunk }) => chunk)));
}
