import { randomUUID } from "node:crypto";

import type { MessageInitShape } from "@bufbuild/protobuf";

import { type ClientOptions, Connection, type Rpc, type Services } from "./connection.js";
import { ClientError, RefusedError } from "./errors.js";
import type { AnswerRequestSchema, PendingRequest } from "./gen/perdure/v1/approvals_pb.js";
import type { Decision } from "./gen/perdure/v1/decisions_pb.js";
import type { Pool, RemoteCall } from "./gen/perdure/v1/executors_pb.js";
import type { File } from "./gen/perdure/v1/files_pb.js";
import type { ListInputsResponse, SentInput } from "./gen/perdure/v1/runs_pb.js";
import type { RewindResponse, Session, SessionWait } from "./gen/perdure/v1/sessions_pb.js";
import type { Token } from "./gen/perdure/v1/tokens_pb.js";
import type { GetUsageResponse, Rating } from "./gen/perdure/v1/usage_pb.js";
import type { EraseUserResponse } from "./gen/perdure/v1/users_pb.js";
import { type ChatMessage, toMessage } from "./history.js";
import { stringifyExactly } from "./json.js";
import { resultOf, type RunResult } from "./results.js";
import { Schedules } from "./schedules.js";
import { type ApprovalFilter, collect, type DecisionFilter, type SessionFilter } from "./search.js";
import { endsAtAWait, EventStream, readWhole, type WatchOptions } from "./stream.js";
import { type ClientTool, specsOf } from "./tools.js";

export type Input =
  | string
  | {
      text?: string;
      images?: { mediaType: string; data: Uint8Array }[];
      documents?: { name: string; data: Uint8Array; mediaType?: string }[];
    };

export interface CommandOptions {
  /** Made up if left out. Pass your own to have a command apply once across your own restarts. */
  commandId?: string;
  signal?: AbortSignal;
}

export interface RunOptions extends CommandOptions, Pick<WatchOptions, "whole" | "until"> {
  /** Created if it is new, and made up if left out. */
  session?: string;
  agent?: string;
  /** What becomes of the input if a run is open. By default the model reads it before its next call. */
  ifBusy?: "steer" | "follow_up" | "interrupt" | "reject";
  /** The W3C trace context that the run belongs to. */
  traceparent?: string;
  /** A JSON Schema that the answer must fit. Input with one is refused if a run is open. */
  outputSchema?: object;
  /** These three describe a new session. Tools and rules read the context; the model and the user do not. */
  context?: object;
  labels?: Record<string, string>;
  title?: string;
  /** These replace the session's client tools, and their calls run in this process while the stream is read. */
  tools?: ClientTool[];
  /** Kept on the input's event, for you to know it by. The model does not see it. */
  clientData?: string;
}

export interface SessionOptions
  extends CommandOptions, Pick<RunOptions, "session" | "agent" | "context" | "labels" | "title"> {
  /** The conversation so far. Each tool call must be followed by its result, and is never run. */
  history?: ChatMessage[];
}

export interface ApproveOptions extends CommandOptions {
  /** Takes the place of the call's arguments: an object, or JSON text. */
  input?: object | string;
  /** Also allow this exact call, or any call of this tool, for the rest of the session. */
  always?: "call" | "tool";
}

export interface CancelOptions extends CommandOptions {
  /** Also take back queued input, which otherwise goes to the model with the next run. */
  withdraw?: boolean;
}

export interface SignalOptions extends CommandOptions {
  /** If no wait takes the signal, start a run with it. */
  wake?: boolean;
  /** Create the session with this agent if it is new. */
  agent?: string;
}

export interface RewindOptions extends CommandOptions {
  /** The last event that you have seen. The rewind is refused if the log has grown since. */
  expectedHead?: number;
  restoreFiles?: boolean;
  /** Refuse if more would go than your own messages and replies that call no tool. */
  ownOnly?: boolean;
}

export interface UsageOptions {
  by?: "day" | "user" | "agent" | "model" | `label:${string}`;
  /** The first and last day to count, in UTC, such as "2026-01-31". */
  since?: string;
  until?: string;
  user?: string;
  /** By default 1,000 rows, and at most 10,000. */
  limit?: number;
}

export interface FeedbackOptions extends CommandOptions {
  /** The reply's event. By default it is the latest reply. */
  atSeq?: number;
  comment?: string;
}

const APPROVE_OPTIONS = ["input", "always", "commandId", "signal"];
const ERASE_MS = 660_000; // The daemon gives an erasure ten minutes.

/**
 * A daemon's API. Streams carry on from their cursor when the daemon restarts, and commands are sent again
 * with the same id, so they apply once. A command returns the `seq` of its first event.
 */
export class Client {
  readonly #connection: Connection;
  /** Runs that start by the clock. */
  readonly schedules: Schedules;

  constructor(options: ClientOptions = {}) {
    this.#connection = new Connection(options);
    this.schedules = new Schedules(this.#connection);
  }

  /** Sends input. Once that is in the log, returns the session's stream from there until no run is open. */
  async run(input: Input, options: RunOptions = {}): Promise<EventStream> {
    const { session, agent, ifBusy, labels, title, clientData, traceparent, whole, until, signal } = options;
    endsAtAWait(until); // A mistake is refused before anything is sent.
    const { text, images, documents } = typeof input === "string" ? { text: input } : input;
    const outputSchema = JSON.stringify(options.outputSchema);
    const about = { session, agent, labels, title, context: stringifyExactly(options.context, "context") };
    const request = { ...about, ifBusy, text, images, documents, outputSchema, clientData, commandId: idOf(options) };
    const { tools } = options;
    const clientTools = tools && { tools: specsOf(tools) };
    const headers = traceparent ? { traceparent } : undefined;
    const sent = await this.call((to, call) => to.runs.send({ ...request, clientTools }, { ...call, headers }), signal);
    return this.watch(sent.session, { afterSeq: sent.seq - 1, untilIdle: true, until, tools, whole, signal });
  }

  /** Runs to a stop and returns only the result. A run that fails is a result too. */
  async send<Output = unknown>(input: Input, options: RunOptions = {}): Promise<RunResult<Output>> {
    const stream = await this.run(input, { ...options, whole: true });
    const result = await this.#resultOf<Output>(stream, options.outputSchema !== undefined);
    if (!result) throw new ClientError(`The stream of ${stream.session} ended before its run did. Read its log.`);
    return result;
  }

  /** Waits as `send` does for the run that is open, as after an approval, or returns the last one's result. */
  async result<Output = unknown>(
    session: string,
    { until, tools, signal }: Pick<WatchOptions, "until" | "tools" | "signal"> = {},
  ): Promise<RunResult<Output>> {
    const { session: info } = await this.call((to, call) => to.sessions.getSession({ session }, call), signal);
    // Backwards, as the last run's end is seldom far from the log's.
    for (let span = 16; ; span *= 16) {
      const afterSeq = Math.max(info!.head - span, 0);
      const stream = this.watch(session, { afterSeq, untilIdle: true, until, tools, whole: true, signal });
      const result = await this.#resultOf<Output>(stream, false, true);
      if (result) return result;
      if (!afterSeq) throw new RefusedError("not_found", `session ${session} has had no run, or has been rewound since`);
    }
  }

  async #resultOf<Output>(stream: EventStream, hasSchema: boolean, unlessRewound = false) {
    const result = await resultOf<Output>(stream, hasSchema, unlessRewound);
    if (result && stream.waiting?.hasMore) result.requests = await this.approvals({ session: stream.session });
    for (const request of result?.requests ?? []) {
      request.event &&= await readWhole(this.#connection, request.session, request.event);
    }
    return result;
  }

  /** Makes an idle session, which may begin with a `history` from elsewhere, and returns its id. */
  async createSession(options: SessionOptions = {}): Promise<string> {
    const { session, agent, labels, title, signal } = options;
    const about = { session, agent, labels, title, context: stringifyExactly(options.context, "context") };
    const request = { ...about, history: options.history?.map(toMessage), commandId: idOf(options) };
    return (await this.call((to, call) => to.sessions.createSession(request, call), signal)).session;
  }

  /**
   * The files that the agent wrote. With `all`, also a template's and those that came with input. The list is
   * `incomplete` if the log does not record them all.
   */
  async files(session: string, { all = false } = {}): Promise<{ files: File[]; incomplete: boolean }> {
    const files: File[] = [];
    while (true) {
      const request = { session, all, afterPath: files.at(-1)?.path };
      const page = await this.call((to, call) => to.files.listFiles(request, call));
      files.push(...page.files);
      if (!page.hasMore) return { files, incomplete: page.incomplete };
    }
  }

  /** The content of a file that `files` lists. */
  async readFile(session: string, path: string): Promise<Uint8Array> {
    const chunks = await this.call((to, call) => Array.fromAsync(to.files.readFile({ session, path }, call)));
    return Buffer.concat(chunks.map(({ chunk }) => chunk));
  }

  /** The agent's changes, for `git apply`, less the paths that match a glob in `exclude`. */
  async patch(session: string, { exclude = [] }: { exclude?: string[] } = {}): Promise<Uint8Array> {
    const chunks = await this.call((to, call) => Array.fromAsync(to.files.readPatch({ session, exclude }, call)));
    return Buffer.concat(chunks.map(({ chunk }) => chunk));
  }

  /** A session's events and deltas. Nothing is sent until it is iterated. */
  watch(session: string, options: WatchOptions = {}): EventStream {
    return new EventStream(this.#connection, session, options);
  }

  /** Gives the model a message before its next call. */
  async steer(session: string, text: string, options: CommandOptions = {}): Promise<number> {
    const request = { session, text, commandId: idOf(options) };
    return (await this.call((to, call) => to.runs.steer(request, call), options.signal)).seq;
  }

  /** Stops the run, its tasks and its subagents. Returns 0 if all was idle. */
  async cancel(session: string, reason = "", options: CancelOptions = {}): Promise<number> {
    const request = { session, reason, withdraw: options.withdraw, commandId: idOf(options) };
    return (await this.call((to, call) => to.runs.cancel(request, call), options.signal)).seq;
  }

  /** Takes back the input that event `seq` queued, or all queued input. Returns 0 if none was left. */
  async withdraw(session: string, seq?: number, options: CommandOptions = {}): Promise<number> {
    const request = { session, seq, commandId: idOf(options) };
    return (await this.call((to, call) => to.runs.withdraw(request, call), options.signal)).seq;
  }

  /** Queues any JSON value for the call that waits on `topic`, now or later. */
  async signal(session: string, topic: string, data: unknown = null, options: SignalOptions = {}): Promise<number> {
    const { wake, agent } = options;
    const text = stringifyExactly(data, "signal");
    const request = { session, topic, data: text, wake, agent, commandId: idOf(options) };
    return (await this.call((to, call) => to.runs.signal(request, call), options.signal)).seq;
  }

  /** What a session's calls wait for besides people: a time, a signal or a callback. */
  async waits(session: string): Promise<SessionWait[]> {
    return (await this.call((to, call) => to.sessions.getSession({ session }, call))).session?.waits ?? [];
  }

  /** A session's open calls of its frontend's tools, oldest first. One with a `claim` has been taken. */
  async clientCalls(session: string): Promise<RemoteCall[]> {
    return (await this.call((to, call) => to.executors.listClientCalls({ session }, call))).calls;
  }

  /** The pools of workers, with their tools, workers and open calls. */
  async pools(): Promise<Pool[]> {
    return (await this.call((to, call) => to.executors.listPools({}, call))).pools;
  }

  /** Stops listing a tool that no connected worker offers. */
  async forgetTool(pool: string, name: string): Promise<void> {
    await this.call((to, call) => to.executors.forgetTool({ pool, name }, call));
  }

  /** The input that the model has not been given yet, oldest first. */
  async queued(session: string): Promise<SentInput[]> {
    return (await this.call((to, call) => to.runs.listQueued({ session }, call))).inputs;
  }

  /**
   * What people wrote to a session and those above it, before and after its event `seq` was decided. For a
   * request, show `later` to whoever answers: it may say to stop.
   */
  inputs(session: string, seq: number): Promise<ListInputsResponse> {
    return this.call((to, call) => to.runs.listInputs({ session, seq }, call));
  }

  /** Takes an idle session's conversation back to `toSeq`. The log keeps everything. */
  rewind(session: string, toSeq: number, options: RewindOptions = {}): Promise<RewindResponse> {
    const { expectedHead, restoreFiles, ownOnly, signal } = options;
    const request = { session, toSeq, expectedHead, restoreFiles, ownOnly, commandId: idOf(options) };
    return this.call((to, call) => to.sessions.rewind(request, call), signal);
  }

  /**
   * All that waits for a person, oldest first and uncut. With `tool` or `search`, it is refused as "busy"
   * while the daemon has logs still to read.
   */
  async approvals(filter: ApprovalFilter = {}): Promise<PendingRequest[]> {
    const requests = await collect(
      (page) => this.call((to, call) => to.approvals.listApprovals({ ...filter, ...page }, call)),
      (page) => page.requests,
    );
    for (const request of requests) {
      request.event &&= await readWhole(this.#connection, request.session, request.event);
    }
    return requests;
  }

  /** The tenant's model calls. `costUsd` leaves out the unpriced and unmetered ones, which each row counts. */
  usage(options: UsageOptions = {}): Promise<GetUsageResponse> {
    return this.call((to, call) => to.usage.getUsage(options, call));
  }

  /** Scores a reply, in place of the caller's earlier score of it. The model does not see it. */
  async feedback(session: string, score: number, options: FeedbackOptions = {}): Promise<number> {
    const { atSeq, comment, signal } = options;
    const request = { session, score, atSeq, comment, commandId: idOf(options) };
    return (await this.call((to, call) => to.usage.giveFeedback(request, call), signal)).seq;
  }

  /** Each author's latest feedback on each reply, the newest session first. */
  ratings(filter: { session?: string; minScore?: number; maxScore?: number } = {}): Promise<Rating[]> {
    return collect(
      (page) => this.call((to, call) => to.usage.listFeedback({ ...filter, ...page, pageSize: 200 }, call)),
      (page) => page.ratings,
    );
  }

  /** Closed requests, the latest decision first. It is refused as "busy" while the daemon has logs still to read. */
  decisions({ limit, ...filter }: DecisionFilter = {}): Promise<Decision[]> {
    return collect(
      (page) => this.call((to, call) => to.decisions.listDecisions({ ...filter, ...page }, call)),
      (page) => page.decisions,
      limit,
    );
  }

  /** Sessions, the most recently active first. A `search` is refused as "busy" while there are logs still to read. */
  sessions({ limit, ...filter }: SessionFilter = {}): Promise<Session[]> {
    return collect(
      (page) => this.call((to, call) => to.sessions.listSessions({ ...filter, ...page }, call)),
      (page) => page.sessions,
      limit,
    );
  }

  /** Deletes all of a person's sessions for good. Name their `issuer` if the id could be from several. */
  eraseUser(user: string, issuer?: string): Promise<EraseUserResponse> {
    return this.#connection.call((to, call) => to.users.eraseUser({ user, issuer }, call), undefined, ERASE_MS);
  }

  /** The client's own token, with its roles and groups. */
  async whoami(): Promise<Token> {
    return (await this.call((to, call) => to.tokens.whoAmI({}, call))).token!;
  }

  /**
   * Allows a call. For an unknown outcome this runs the call again; for a budget it raises the caps.
   * Under a quorum it is one vote, and the request stays pending until there are enough.
   */
  async approve(id: string, options: ApproveOptions = {}): Promise<number> {
    // Or `approve(id, { amount: 5 })` and `approve(id, false)` would allow the call as it stands.
    if (typeof options !== "object" || Object.keys(options).some((key) => !APPROVE_OPTIONS.includes(key))) {
      throw new RefusedError(
        "invalid",
        `approve takes { ${APPROVE_OPTIONS.join(", ")} }; an edit goes in input`,
      );
    }
    const { input, always } = options;
    if (input === "") throw new RefusedError("invalid", "the edit is empty; leave input out to make none");
    const edited = typeof input === "string" ? input : stringifyExactly(input, "edit");
    return this.#close({ id, allow: true, arguments: edited, always }, options);
  }

  /** Denies a call or declines a question. The model reads `reason`. */
  deny(id: string, reason = "", options: CommandOptions = {}): Promise<number> {
    return this.#close({ id, text: reason }, options);
  }

  /** Answers a question, or gives the real result of an unknown outcome, which may be that it `failed`. */
  async answer(
    id: string,
    text: string,
    options: CommandOptions & { failed?: boolean } = {},
  ): Promise<number> {
    // With no text, the call of an unknown outcome would run again.
    if (!text.trim()) throw new RefusedError("invalid", "the answer is empty");
    return this.#close({ id, allow: true, text, failed: options.failed ?? false }, options);
  }

  /**
   * Any other unary call, with the same retries and errors. `rpc` may run more than once, so make a
   * command's id outside it.
   */
  call<T>(rpc: Rpc<Promise<T>>, signal?: AbortSignal): Promise<T> {
    return this.#connection.call(rpc, signal);
  }

  /** Any other streaming call. `rpc` runs again each time that the stream breaks. */
  stream<T>(rpc: Rpc<AsyncIterable<T>>, signal?: AbortSignal): AsyncIterable<T> {
    return this.#connection.stream(rpc, signal);
  }

  /** The generated clients with no retries, for calls that take no command id and are not safe to repeat. */
  get services(): Services {
    return this.#connection.services;
  }

  /** Ends the calls that are still open. Runs carry on. An idle client does not keep Node alive. */
  close(): void {
    this.#connection.close();
  }

  async #close(
    answer: MessageInitShape<typeof AnswerRequestSchema>,
    options: CommandOptions,
  ): Promise<number> {
    const request = { ...answer, commandId: idOf(options) };
    return (await this.call((to, call) => to.approvals.answer(request, call), options.signal)).seq;
  }
}

function idOf(options: CommandOptions): string {
  return options.commandId || randomUUID();
}
