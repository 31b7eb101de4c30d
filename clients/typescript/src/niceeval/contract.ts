/** What the adapter uses of niceeval 0.13.3's types. They are structural, so niceeval is not a dependency. */

export type Json = null | boolean | number | string | Json[] | { [key: string]: Json };

export type ToolClass = "file_read" | "file_write" | "file_edit" | "shell" | "glob" | "grep" | "agent_task";

export type CommandProjection =
  | { kind: "not-command" }
  | {
      kind: "command";
      original: { state: "opaque"; reason: "unsupported-protocol" };
      logical: {
        state: "opaque";
        normalizer: "logical-command/v1";
        reason: "original-opaque";
        originalReason: "unsupported-protocol";
      };
    };

export type Operation =
  | { kind: "tool"; name: string; input: Json; tool: ToolClass | "unknown"; command: CommandProjection }
  | { kind: "subagent"; name: string };

export interface InputRequest {
  id: string;
  prompt: string;
  action?: string;
  input?: Json;
  options?: { id: string }[];
}

type Finished = { type: "operation.finished"; operationId: string; output: Json };

export type StreamEvent =
  | { type: "message"; role: "assistant"; text: string }
  | { type: "thinking"; text: string }
  | { type: "operation.started"; operationId: string; operation: Operation }
  | (Finished & { kind: "tool"; status: "completed" | "failed" | "rejected" })
  | (Finished & { kind: "subagent"; status: "completed" | "failed" })
  | { type: "input.requested"; request: InputRequest }
  | { type: "compaction"; reason: string }
  | { type: "error"; message: string };

export interface Usage {
  /** Without the cached parts. */
  inputTokens: number;
  outputTokens: number;
  cacheReadTokens: number;
  cacheCreationTokens: number;
  costUSD?: number;
}

export interface Turn {
  status: "completed" | "failed" | "waiting";
  events: StreamEvent[];
  usage: Usage;
}

export interface InputResponse {
  requestId: string;
  optionId?: string;
  text?: string;
}

export interface TurnInput {
  text: string;
  files?: readonly { mimeType: string; dataBase64: string }[];
  responses?: readonly InputResponse[];
}

export interface Context {
  signal: AbortSignal;
  model?: string;
  experimentId?: string;
  attempt?: { id: string; index: number };
  session: { readonly id?: string; capture(id: string): void };
  telemetry?: { headers?: Readonly<Record<string, string>> };
}

export interface SendFailure {
  type: "agent-send-failed";
  acceptance: "rejected" | "started" | "unknown";
  message: string;
}
