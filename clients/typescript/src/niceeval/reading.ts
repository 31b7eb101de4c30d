/** One session's events as niceeval's. */

import type { StoredEvent } from "../events.js";
import type { PendingRequest } from "../gen/perdure/v1/approvals_pb.js";
import type * as pb from "../gen/perdure/v1/events_pb.js";
import type { CommandProjection, InputRequest, Json, StreamEvent, ToolClass, Turn } from "./contract.js";

const TOOL_CLASSES = new Map<string, ToolClass>([
  ["read_file", "file_read"],
  ["write_file", "file_write"],
  ["edit_file", "file_edit"],
  ["delete_file", "file_edit"],
  ["bash", "shell"],
  ["glob", "glob"],
  ["grep", "grep"],
  ["subagent", "agent_task"],
]);

// The shell tool takes a script, so there is no list of arguments to report.
const SHELL_SCRIPT: CommandProjection = {
  kind: "command",
  original: { state: "opaque", reason: "unsupported-protocol" },
  logical: {
    state: "opaque",
    normalizer: "logical-command/v1",
    reason: "original-opaque",
    originalReason: "unsupported-protocol",
  },
};

/** How far a session has been reported. It lasts from one turn to the next, as calls do. */
export class Reading {
  cursor = 0;
  /** The calls with no result yet, each with the subagent that it started, if any. */
  readonly #openCalls = new Map<string, string | undefined>();
  /** The operation that each task will finish. A call that moved to the background is one with its task. */
  readonly #tasks = new Map<string, string>();

  /** Whether each open call is held up by one of these requests. */
  isHeldUpBy(pending: PendingRequest[], session: string): boolean {
    const holdsUp = (request: PendingRequest, callId: string, child = "") =>
      request.session === session
        ? requestOf(request)?.callId === callId
        : [...request.ancestors, request.session].includes(child);
    return [...this.#openCalls].every(([id, child]) =>
      pending.some((request) => holdsUp(request, id, child)),
    );
  }

  addTo(turn: Turn, event: StoredEvent): void {
    this.cursor = event.seq;
    turn.events.push(...this.#translate(event));
    if (event.type === "done") turn.status = event.reason === "stop" ? "completed" : "failed";
    else if ("usage" in event && event.usage) spend(turn, event.usage);
  }

  *#translate(event: StoredEvent): Generator<StreamEvent> {
    switch (event.type) {
      case "message":
        if (event.origin === "model") yield* said(event.message?.content ?? []);
        break;
      case "toolUse":
        this.#openCalls.set(event.callId, undefined);
        yield started(event.callId, event.name, event.arguments);
        break;
      case "toolResult":
        this.#openCalls.delete(event.callId);
        if (!this.#tasks.has(`task-${event.callId}`)) yield finished(event.callId, event);
        break;
      case "backgroundStarted":
        if (event.id === `task-${event.callId}`) {
          this.#tasks.set(event.id, event.callId);
        } else if (event.tool) {
          this.#tasks.set(event.id, event.id);
          yield started(event.id, event.tool, event.arguments);
        }
        break;
      case "backgroundCompleted": {
        const operationId = this.#tasks.get(event.id);
        if (operationId) yield finished(operationId, event);
        break;
      }
      case "subagentStarted": {
        if (this.#openCalls.has(event.callId)) this.#openCalls.set(event.callId, event.session);
        const operation = { kind: "subagent", name: event.agent } as const;
        yield { type: "operation.started", operationId: event.session, operation };
        break;
      }
      case "subagentCompleted": {
        const status = event.reason === "stop" ? "completed" : "failed";
        yield {
          type: "operation.finished",
          kind: "subagent",
          operationId: event.session,
          output: event.text,
          status,
        };
        break;
      }
      case "compaction":
        yield { type: "compaction", reason: event.reason };
        break;
      case "error":
        yield { type: "error", message: event.message };
    }
  }
}

export function requestOf({ event }: PendingRequest): pb.ApprovalRequest | pb.InputRequest | undefined {
  const kind = event?.kind;
  return kind?.case === "approvalRequest" || kind?.case === "inputRequest" ? kind.value : undefined;
}

/** "approval", "question", "unknown_outcome" or "budget". */
export function kindOf({ event }: PendingRequest): string {
  return event?.kind.case === "inputRequest" ? event.kind.value.kind : "approval";
}

function whyItAsks({ rules, reason, note }: pb.ApprovalRequest): string {
  return [...(rules.length > 0 ? rules.map((rule) => rule.reason) : [reason]), note].filter(Boolean).join(" ");
}

export function toInputRequest(pending: PendingRequest): InputRequest {
  const request = requestOf(pending)!;
  const isApproval = request.$typeName === "perdure.v1.ApprovalRequest";
  const options = !isApproval && request.kind === "question" ? request.options : ["approve", "deny"];
  return {
    id: pending.id,
    prompt: isApproval ? whyItAsks(request) || `Allow ${request.tool}?` : request.prompt,
    ...(request.tool && { action: request.tool }),
    ...(request.arguments && { input: parsed(request.arguments) }),
    ...(options.length > 0 && { options: options.map((id) => ({ id })) }),
  };
}

function* said(blocks: pb.ContentBlock[]): Generator<StreamEvent> {
  let text = "";
  for (const { kind } of blocks) {
    if (kind.case === "thinking" && kind.value.text) yield { type: "thinking", text: kind.value.text };
    if (kind.case === "text") text += kind.value.text;
  }
  if (text) yield { type: "message", role: "assistant", text };
}

function started(operationId: string, name: string, args: string): StreamEvent {
  const tool = TOOL_CLASSES.get(name) ?? "unknown";
  const command = tool === "shell" ? SHELL_SCRIPT : ({ kind: "not-command" } as const);
  return {
    type: "operation.started",
    operationId,
    operation: { kind: "tool", name, input: parsed(args), tool, command },
  };
}

function finished(operationId: string, result: { content: string; status: string }): StreamEvent {
  const status =
    result.status === "completed" ? "completed" : result.status === "denied" ? "rejected" : "failed";
  return { type: "operation.finished", kind: "tool", operationId, output: result.content, status };
}

/** A model may write arguments that are not JSON. Those are reported as text. */
function parsed(args: string): Json {
  try {
    return JSON.parse(args || "{}");
  } catch {
    return args;
  }
}

function spend({ usage }: Turn, spent: pb.Usage): void {
  usage.inputTokens += Number(spent.inputTokens - spent.cacheReadTokens - spent.cacheWriteTokens);
  usage.outputTokens += Number(spent.outputTokens);
  usage.cacheReadTokens += Number(spent.cacheReadTokens);
  usage.cacheCreationTokens += Number(spent.cacheWriteTokens);
  if (spent.costUsd !== undefined) usage.costUSD = (usage.costUSD ?? 0) + spent.costUsd;
}
