/** Lets niceeval 0.13.3 evaluate a hosted agent: `defineAgent(hostedAgent({ agent: "support" }))`. */

import { randomUUID } from "node:crypto";

import { Client } from "../client.js";
import type { ClientOptions } from "../connection.js";
import { RefusedError, UnauthenticatedError } from "../errors.js";
import type { Context, InputResponse, SendFailure, Turn, TurnInput } from "./contract.js";
import { kindOf, Reading, toInputRequest } from "./reading.js";

export interface HostedAgentOptions extends ClientOptions {
  /** By default the daemon's default agent. */
  agent?: string;
}

const COMPLETE = { status: "complete" } as const;

/** What `defineAgent` takes. Each conversation of an eval is one session, whose id begins `niceeval-`. */
export function hostedAgent({ agent = "", ...options }: HostedAgentOptions = {}) {
  const client = new Client(options);
  // By attempt, then by session. `teardown` is told its attempt, but not that attempt's sessions.
  const attempts = new Map<string, Map<string, Reading>>();

  function readingOf(ctx: Context, session: string): Reading {
    const readings = attempts.get(attemptOf(ctx)) ?? new Map<string, Reading>();
    const reading = readings.get(session) ?? new Reading();
    attempts.set(attemptOf(ctx), readings.set(session, reading));
    return reading;
  }

  async function createSession({ model, signal }: Context): Promise<string> {
    const commandId = randomUUID();
    const request = { session: `niceeval-${commandId}`, agent, model, commandId };
    return (await client.call((to, call) => to.sessions.createSession(request, call), signal)).session;
  }

  return {
    name: agent ? `perdure-${agent}` : "perdure",
    evidenceCoverage: {
      events: COMPLETE,
      actions: COMPLETE,
      messages: COMPLETE,
      usage: COMPLETE,
      status: COMPLETE,
      data: { status: "unavailable", reason: "a hosted run ends in text" } as const,
    },

    async send(input: TurnInput, ctx: Context): Promise<Turn> {
      let session = ctx.session.id;
      let acceptance: SendFailure["acceptance"] = "rejected";
      try {
        if (!session) ctx.session.capture((session = await createSession(ctx)));
        const reading = readingOf(ctx, session);
        acceptance = "unknown";
        for (const response of input.responses ?? []) {
          await respond(client, session, response);
          acceptance = "started";
        }
        if (!input.responses?.length) await start(client, session, input, ctx);
        acceptance = "started";
        return await readTurn(client, session, reading, ctx.signal);
      } catch (error) {
        if (session && ctx.signal.aborted) await stop(client, session);
        const wasRefused = error instanceof RefusedError || error instanceof UnauthenticatedError;
        throw {
          type: "agent-send-failed",
          acceptance: acceptance === "unknown" && wasRefused ? "rejected" : acceptance,
          message: error instanceof Error ? error.message : String(error),
        } satisfies SendFailure;
      }
    },

    async teardown(ctx: Context): Promise<void> {
      const sessions = [...(attempts.get(attemptOf(ctx))?.keys() ?? [])];
      attempts.delete(attemptOf(ctx));
      await Promise.all(sessions.map((session) => stop(client, session)));
    },
  };
}

function attemptOf({ experimentId, attempt }: Context): string {
  return JSON.stringify([experimentId, attempt?.id, attempt?.index]);
}

async function start(client: Client, session: string, input: TurnInput, ctx: Context): Promise<void> {
  const images = input.files?.map((file) => ({
    mediaType: file.mimeType,
    data: Buffer.from(file.dataBase64, "base64"),
  }));
  const traceparent = ctx.telemetry?.headers?.traceparent;
  await client.run({ text: input.text, images }, { session, traceparent, signal: ctx.signal });
}

async function respond(client: Client, session: string, response: InputResponse): Promise<number> {
  const { requestId: id, optionId, text } = response;
  const request = (await client.approvals({ session })).find((pending) => pending.id === id);
  if (!request) throw new RefusedError("not_found", `request ${id} is not pending`);
  const kind = kindOf(request);
  if (kind === "question") return client.answer(id, text ?? optionId ?? "");
  if (optionId === "approve") return client.approve(id);
  return kind === "unknown_outcome" && text ? client.answer(id, text) : client.deny(id, text);
}

/** Reads on until the run ends, or can do nothing more without a person. */
async function readTurn(
  client: Client,
  session: string,
  reading: Reading,
  signal: AbortSignal,
): Promise<Turn> {
  const usage = { inputTokens: 0, outputTokens: 0, cacheReadTokens: 0, cacheCreationTokens: 0 };
  const turn: Turn = { status: "completed", events: [], usage };
  let mayBeWaiting = true;
  for await (const item of client.watch(session, {
    afterSeq: reading.cursor,
    untilIdle: true,
    whole: true,
    signal,
  })) {
    if (item.type === "textDelta" || item.type === "thinkingDelta") continue;
    if (item.type !== "nestedRequests") reading.addTo(turn, item);
    mayBeWaiting ||= ["approvalRequest", "inputRequest", "nestedRequests"].includes(item.type);
    if (!mayBeWaiting) continue;
    const pending = await client.approvals({ session });
    mayBeWaiting = pending.length > 0;
    if (!mayBeWaiting || !reading.isHeldUpBy(pending, session)) continue;
    const now = await client.call((to, call) => to.sessions.getSession({ session }, call), signal);
    if (now.session?.head !== reading.cursor) continue;
    for (const request of pending)
      turn.events.push({ type: "input.requested", request: toInputRequest(request) });
    return { ...turn, status: "waiting" };
  }
  return turn;
}

/** An attempt that is over must not go on spending, or leave its requests in people's inbox. */
async function stop(client: Client, session: string): Promise<void> {
  const signal = AbortSignal.timeout(10_000);
  await client.cancel(session, "the eval attempt ended", { signal }).catch((error: Error) => {
    process.emitWarning(`Session ${session} could not be cancelled: ${error.message}`);
  });
}
