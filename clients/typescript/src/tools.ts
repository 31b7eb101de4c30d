/** A frontend's own tools: taking their calls, running each once, and keeping its result until it is logged. */

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

import type { MessageInitShape } from "@bufbuild/protobuf";

import type { Connection } from "./connection.js";
import { RefusedError, UnreachableError } from "./errors.js";
import type { RemoteToolSpecSchema } from "./gen/perdure/v1/events_pb.js";
import type { HeldCall, RemoteCall } from "./gen/perdure/v1/executors_pb.js";
import { parseExactly, withBigints } from "./json.js";

export interface ClientTool<Input = any> {
  name: string;
  description?: string;
  /** A JSON Schema of the type "object". The daemon checks each call against it. */
  parameters?: object;
  /** How long a call may wait to be taken, and then how long it may run. By default 600. */
  timeoutS?: number;
  /** A call may run again if this process vanishes. */
  retrySafe?: boolean;
  /** Change it when the same arguments come to mean something else. */
  version?: string;
  /**
   * The model reads a string as it is, anything else as JSON, and what is thrown as a failure. An integer that
   * is too large for a number comes as a bigint.
   */
  execute(input: Input, context: ClientToolContext): unknown;
}

export interface ClientToolContext {
  session: string;
  callId: string;
  /** The same on every attempt at this call. */
  idempotencyKey: string;
  /** Aborts when the call is cancelled or times out, or the stream is left. */
  signal: AbortSignal;
}

interface Held {
  takenAt: number;
  stop: AbortController;
  /** Set once it only waits to hand its result over. */
  returned?: Promise<void>;
}

const CONCURRENCY = 10;
const WAIT_S = 10;
const PAUSE_MS = 200;
const LEAVE_TIMEOUT_MS = 3000;
const TRUSTED_SHARE = 0.9; // Of the time to live. The rest allows for clocks that run at different rates.

export function specsOf(tools: ClientTool[]): MessageInitShape<typeof RemoteToolSpecSchema>[] {
  return tools.map(({ name, description, parameters, timeoutS, retrySafe, version, execute }) => {
    if (typeof execute !== "function") throw new RefusedError("invalid", `the tool ${name} has no execute`);
    const schema = JSON.stringify(parameters ?? { type: "object", properties: {} });
    return { name, description, parameters: schema, timeoutS, retrySafe, version };
  });
}

/** Serves one session from `start` until `stop`. */
export class Frontend {
  readonly #connection: Connection;
  readonly #session: string;
  readonly #tools: ClientTool[];
  readonly #held = new Map<string, Held>();
  /** Claims whose reply may have been lost. Their calls are given back, since they have not run. */
  #unanswered: string[] = [];
  readonly #stopping = new AbortController();
  readonly #gone = new AbortController();
  readonly #failure = new AbortController();
  #executor = "";
  #digests: string[] = [];
  #validUntil = 0;
  #beatMs = 1000;
  #serving: Promise<unknown> = Promise.resolve();

  constructor(connection: Connection, session: string, tools: ClientTool[]) {
    this.#connection = connection;
    this.#session = session;
    this.#tools = tools;
  }

  /** Returns a signal that aborts, with the error, if it cannot go on. */
  start(): AbortSignal {
    const loops = () => Promise.all([this.#keep(() => this.#pulse()), this.#keep(() => this.#take())]);
    this.#serving = this.#keep(
      () => this.#beat(this.#stopping.signal),
      () => !this.#executor,
    ).then(loops);
    return this.#failure.signal;
  }

  /** Calls that still run are then lost. If the daemon cannot be told, its silence says the same. */
  async stop(): Promise<void> {
    this.#stopping.abort();
    await this.#serving;
    const timer = setTimeout(() => this.#gone.abort(), LEAVE_TIMEOUT_MS);
    const { signal } = this.#gone;
    for (const held of this.#held.values()) held.stop.abort();
    if (this.#executor && this.#unanswered.length) await this.#beat(signal).catch(() => {});
    await Promise.allSettled([...this.#held.values()].map((held) => held.returned));
    const leaving = { session: this.#session, executor: this.#executor, leaving: true };
    if (this.#executor) {
      await this.#connection
        .call((to, call) => to.executors.heartbeat(leaving, call), signal)
        .catch(() => {});
    }
    clearTimeout(timer);
    this.#gone.abort();
  }

  async #keep(step: () => Promise<void>, isNeeded = () => true): Promise<void> {
    while (!this.#stopping.signal.aborted && isNeeded()) {
      try {
        await step();
      } catch (error) {
        if (isOverRate(error)) await sleep(PAUSE_MS);
        else if (!this.#stopping.signal.aborted) this.#fail(error);
      }
    }
  }

  #fail(error: unknown): void {
    this.#failure.abort(error);
    this.#stopping.abort();
  }

  async #pulse(): Promise<void> {
    const { signal } = this.#stopping;
    await sleep(this.#beatMs, undefined, { signal });
    await this.#beat(signal);
  }

  /** Joins if need be, stops the calls that were cancelled, and gives back those that never arrived. */
  async #beat(signal: AbortSignal): Promise<void> {
    const joining = !this.#executor;
    const executor = this.#executor || randomUUID();
    const request = { session: this.#session, executor, joining, tools: joining ? specsOf(this.#tools) : [] };
    let sentAt = 0;
    const reply = await this.#connection.call((to, call) => {
      sentAt = performance.now();
      return to.executors.heartbeat(request, call);
    }, signal);
    if (reply.expelled) {
      // Its calls run on, since a late result is still logged.
      for (const held of this.#held.values()) held.takenAt = Infinity;
      [this.#executor, this.#validUntil] = ["", 0];
      return;
    }
    if (joining) [this.#executor, this.#digests] = [executor, reply.digests];
    this.#validUntil = sentAt + reply.ttlS * 1000 * TRUSTED_SHARE;
    this.#beatMs = Math.min(reply.ttlS * 200, 1000);
    for (const [id, held] of this.#held) {
      if (held.takenAt < sentAt && !reply.held.some((it) => it.id === id)) held.stop.abort();
    }
    for (const call of reply.held) {
      if (this.#held.has(call.id) || !this.#unanswered.includes(call.claim)) continue;
      this.#hold(call, async (held) => (held.returned = this.#return(call, "released")));
    }
  }

  async #take(): Promise<void> {
    const { signal } = this.#stopping;
    const count = CONCURRENCY - this.#held.size;
    if (count < 1 || performance.now() >= this.#validUntil) return sleep(PAUSE_MS / 4, undefined, { signal });
    const executor = this.#executor;
    const request = { session: this.#session, executor, digests: this.#digests, count, waitS: WAIT_S };
    const { calls, resultBytesMax } = await this.#connection.call(async (to, call) => {
      const claim = randomUUID();
      try {
        return await to.executors.takeCalls({ ...request, claim }, call);
      } catch (error) {
        this.#unanswered = [...this.#unanswered.slice(-999), claim];
        throw error;
      }
    }, signal);
    // After a freeze a claim may be old, and the model may have been told that its outcome is unknown.
    const isValid = executor === this.#executor && performance.now() < this.#validUntil && !signal.aborted;
    for (const call of calls) {
      this.#hold(call, async (held) => {
        const [status, text] = isValid ? await this.#run(call, held.stop.signal) : ["released", ""];
        await (held.returned = this.#return(call, status, cut(text, resultBytesMax)));
      });
    }
  }

  #hold({ id }: HeldCall | RemoteCall, work: (held: Held) => Promise<void>): void {
    const held = { takenAt: performance.now(), stop: new AbortController() };
    this.#held.set(id, held);
    work(held)
      .catch((error) => this.#fail(error))
      .finally(() => this.#held.delete(id));
  }

  async #run(call: RemoteCall, stopped: AbortSignal): Promise<[status: string, text: string]> {
    const tool = this.#tools.find(({ name }) => name === call.tool)!;
    const signal = AbortSignal.any([stopped, AbortSignal.timeout(Math.ceil(call.timeoutS * 1000))]);
    const { session, callId, idempotencyKey } = call;
    let value: unknown;
    try {
      // With a long id rounded, the tool would run another call than the one that was judged and approved.
      value = await tool.execute(parseExactly(call.arguments), { session, callId, idempotencyKey, signal });
    } catch (error) {
      return signal.aborted
        ? ["unknown", `Outcome unknown: it was stopped. ${error}`]
        : ["failed", `${error}`];
    }
    try {
      return ["completed", typeof value === "string" ? value : (JSON.stringify(value, withBigints) ?? "")];
    } catch (error) {
      return ["completed", `The call has run, so do not repeat it. Its result is not JSON: ${error}`];
    }
  }

  async #return({ session, id, claim }: HeldCall | RemoteCall, status: string, text = ""): Promise<void> {
    const request = { session, id, claim, status, text };
    while (true) {
      try {
        await this.#connection.call((to, call) => to.executors.returnCall(request, call), this.#gone.signal);
        return;
      } catch (error) {
        const hasEnded = error instanceof RefusedError && ["not_found", "state"].includes(error.code);
        if (hasEnded || this.#gone.signal.aborted) return; // The log says what became of it.
        if (!(isOverRate(error) || error instanceof UnreachableError)) throw error;
        await sleep(PAUSE_MS);
      }
    }
  }
}

function isOverRate(error: unknown): boolean {
  return error instanceof RefusedError && error.details.limit === "requests_per_s";
}

function cut(text: string, bytesMax: number): string {
  const data = Buffer.from(text); // This also mends half an emoji, which protobuf would refuse.
  if (data.length <= bytesMax) return data.toString();
  const kept = Math.max(bytesMax - 100, 0);
  return `${data.subarray(0, kept).toString()}\n[${data.length - kept} more bytes were cut]`;
}
