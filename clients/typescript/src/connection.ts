/** Calls and streams that outlast a daemon: the one place that retries. */

import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import type { ConnectionOptions } from "node:tls";

import { type CallOptions, ConnectError, createClient, type Transport } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";

import { ClientError, lastingError, UnreachableError } from "./errors.js";
import { AgentService } from "./gen/perdure/v1/agents_pb.js";
import { ApprovalService } from "./gen/perdure/v1/approvals_pb.js";
import { DecisionService } from "./gen/perdure/v1/decisions_pb.js";
import { EvalService } from "./gen/perdure/v1/evals_pb.js";
import { ExecutorService } from "./gen/perdure/v1/executors_pb.js";
import { FileService } from "./gen/perdure/v1/files_pb.js";
import { RunService } from "./gen/perdure/v1/runs_pb.js";
import { ScheduleService } from "./gen/perdure/v1/schedules_pb.js";
import { SessionService } from "./gen/perdure/v1/sessions_pb.js";
import { TaskService } from "./gen/perdure/v1/tasks_pb.js";
import { TokenService } from "./gen/perdure/v1/tokens_pb.js";
import { UsageService } from "./gen/perdure/v1/usage_pb.js";
import { UserService } from "./gen/perdure/v1/users_pb.js";

export interface ClientOptions {
  /** `HOST:PORT`, or several replicas with commas between. By default `PERDURE_SERVER`, else 127.0.0.1:7437. */
  server?: string;
  /** By default `PERDURE_TOKEN`. */
  token?: string;
  /** Act for this user: new sessions are theirs, and no others can be reached. */
  user?: string | { id: string; issuer: string };
  /** By default as `PERDURE_TLS` and `PERDURE_TLS_CA`, `_CERT`, `_KEY` and `_NAME` say. */
  tls?: boolean | Pick<ConnectionOptions, "ca" | "cert" | "key" | "servername">;
  /** How long to keep trying once a daemon is lost. One never reached is an error at once. */
  patienceMs?: number;
  /** How long a call may take, or a stream go without even a heartbeat, before it is made again. */
  silenceMs?: number;
}

/** The generated clients, as they are. */
export type Services = ReturnType<typeof servicesOn>;

export type Rpc<T> = (services: Services, options: CallOptions) => T;

interface Replica {
  address: string;
  sessions: Http2SessionManager;
  services: Services;
}

interface Outage {
  failures: number;
  since: number;
}

export class Connection {
  readonly #replicas: Replica[];
  readonly #patienceMs: number;
  readonly #silenceMs: number;
  readonly #closing = new AbortController();
  #inUse = 0;
  #everReached = false;

  constructor(options: ClientOptions) {
    const token = (options.token ?? process.env.PERDURE_TOKEN ?? "").trim();
    if (!/^[ -~]*$/.test(token)) throw new ClientError("The token holds characters that no token has.");
    const tls = options.tls ?? tlsFromEnvironment();
    const addresses = (options.server || process.env.PERDURE_SERVER || "127.0.0.1:7437").split(",");
    const headers = { authorization: `Bearer ${token}`, ...actingFor(options) };
    this.#replicas = addresses.map((address) => replicaAt(address.trim(), headers, tls));
    this.#patienceMs = options.patienceMs ?? 120_000;
    this.#silenceMs = options.silenceMs ?? 45_000;
  }

  get services(): Services {
    return this.#replicas[this.#inUse]!.services;
  }

  /** Calls until there is a reply. */
  async call<T>(rpc: Rpc<Promise<T>>, signal?: AbortSignal, silenceMs?: number): Promise<T> {
    async function* once(services: Services, options: CallOptions) {
      yield await rpc(services, options);
    }
    for await (const reply of this.stream(once, signal, silenceMs)) return reply;
    throw new ClientError("The call ended with no reply.");
  }

  /** Yields the responses of the call that `start` makes, and makes it again whenever it breaks. */
  async *stream<T>(
    start: Rpc<AsyncIterable<T>>,
    signal?: AbortSignal,
    silenceMs = this.#silenceMs,
  ): AsyncGenerator<T> {
    const wanted = AbortSignal.any([this.#closing.signal, ...(signal ? [signal] : [])]);
    const outage: Outage = { failures: 0, since: 0 };
    while (true) {
      wanted.throwIfAborted();
      const replica = this.#replicas[this.#inUse]!;
      const attempt = new AbortController();
      const giveUp = () => attempt.abort(new Error("it is silent"));
      let silence = setTimeout(giveUp, silenceMs);
      let failure: ConnectError;
      try {
        const options = { signal: AbortSignal.any([wanted, attempt.signal]) };
        for await (const response of start(replica.services, options)) {
          clearTimeout(silence); // The reader's own slowness is not the daemon's silence.
          this.#everReached = true;
          outage.failures = 0;
          yield response;
          silence = setTimeout(giveUp, silenceMs);
        }
        return;
      } catch (error) {
        wanted.throwIfAborted();
        if (!(error instanceof ConnectError)) throw error;
        if (attempt.signal.aborted) replica.sessions.abort();
        failure = error;
      } finally {
        clearTimeout(silence);
        attempt.abort();
      }
      await this.#backOff(replica, failure, outage);
    }
  }

  close(): void {
    this.#closing.abort(new ClientError("This client is closed. Make a new one."));
    for (const replica of this.#replicas) replica.sessions.abort();
  }

  /** Waits until the next try is due, or throws if there should be none. */
  async #backOff(replica: Replica, failure: ConnectError, outage: Outage): Promise<void> {
    this.#everReached ||= failure.metadata.has("grpc-status");
    const lasting = lastingError(failure, replica.address);
    if (lasting) throw lasting;
    this.#inUse = (this.#replicas.indexOf(replica) + 1) % this.#replicas.length;
    if (outage.failures++ === 0) outage.since = performance.now();
    if (!this.#everReached && outage.failures >= this.#replicas.length) {
      throw new UnreachableError(
        `Cannot reach a daemon at ${replica.address} (${failure.rawMessage}). ` +
          "Start one with `perdure serve`, or set PERDURE_SERVER to where one listens.",
      );
    }
    if (performance.now() - outage.since > this.#patienceMs) {
      throw new UnreachableError(
        `Lost the daemon at ${replica.address}, and it was not back within ${this.#patienceMs / 1000} s ` +
          `(${failure.rawMessage}). Runs carry on once it is started again.`,
      );
    }
    await sleep(Math.min(25 * 2 ** outage.failures, 1000) * (0.5 + Math.random() / 2));
  }
}

function actingFor(options: ClientOptions): Record<string, string> {
  if (!("user" in options)) return {};
  const { id, issuer } = typeof options.user === "object" ? options.user : { id: options.user, issuer: "" };
  // Or a variable that is not set would give the client everyone's sessions.
  if (!id) throw new ClientError("The user has no id. To act for nobody, leave user out.");
  return { "perdure-user": encodeURIComponent(id), "perdure-issuer": encodeURIComponent(issuer) };
}

function replicaAt(address: string, headers: Record<string, string>, tls: ClientOptions["tls"]): Replica {
  const baseUrl = `${tls ? "https" : "http"}://${address}`;
  if (!/^([\w.-]+|\[[\da-f:.]+\]):\d+$/i.test(address) || !URL.canParse(baseUrl)) {
    throw new ClientError(
      `${JSON.stringify(address)} is not an address. Write HOST:PORT, as in 127.0.0.1:7437.`,
    );
  }
  const sessions = new Http2SessionManager(baseUrl, {}, typeof tls === "object" ? tls : {});
  const transport = createGrpcTransport({
    baseUrl,
    sessionManager: sessions,
    readMaxBytes: 64 << 20,
    interceptors: [
      (next) => (request) => {
        for (const [name, value] of Object.entries(headers)) request.header.set(name, value);
        return next(request);
      },
    ],
  });
  return { address, sessions, services: servicesOn(transport) };
}

function servicesOn(transport: Transport) {
  return {
    agents: createClient(AgentService, transport),
    approvals: createClient(ApprovalService, transport),
    decisions: createClient(DecisionService, transport),
    evals: createClient(EvalService, transport),
    executors: createClient(ExecutorService, transport),
    files: createClient(FileService, transport),
    runs: createClient(RunService, transport),
    schedules: createClient(ScheduleService, transport),
    sessions: createClient(SessionService, transport),
    tasks: createClient(TaskService, transport),
    tokens: createClient(TokenService, transport),
    usage: createClient(UsageService, transport),
    users: createClient(UserService, transport),
  };
}

function tlsFromEnvironment(): ClientOptions["tls"] {
  const [ca, cert, key] = ["CA", "CERT", "KEY"].map((name) => {
    const path = process.env[`PERDURE_TLS_${name}`];
    try {
      return path ? readFileSync(path) : undefined;
    } catch (cause) {
      throw new ClientError(`Cannot read ${path}. Check PERDURE_TLS_${name}.`, { cause });
    }
  });
  const wanted = !/^(|0|false|no|off)$/i.test(process.env.PERDURE_TLS?.trim() ?? "");
  const servername = process.env.PERDURE_TLS_NAME?.trim();
  return Boolean(wanted || ca || cert || key) && { ca, cert, key, ...(servername && { servername }) };
}
