/** Messages from elsewhere, for a new session. The daemon checks them. */

import type { MessageInitShape } from "@bufbuild/protobuf";

import { RefusedError } from "./errors.js";
import type { ContentBlockSchema, MessageSchema } from "./gen/perdure/v1/events_pb.js";

type Block = MessageInitShape<typeof ContentBlockSchema>;

/** A message in OpenAI's chat format. Its content is text, or the API's own blocks. */
export interface ChatMessage {
  role: string;
  content?: string | null | ({ type: "text"; text: string } | Block)[];
  tool_calls?: { id: string; type?: "function"; function: { name: string; arguments: string } }[];
  tool_call_id?: string;
}

export function toMessage(message: ChatMessage, index: number): MessageInitShape<typeof MessageSchema> {
  const { role, content, tool_calls: calls, tool_call_id: callId } = message;
  const parts = typeof content === "string" ? [{ type: "text", text: content } as const] : (content ?? []);
  const blocks = parts.map((part): Block => {
    if ("kind" in part && !callId) return part;
    if ("text" in part) return { kind: { case: "text", value: { text: part.text } } };
    throw new RefusedError("invalid", `history[${index}]: its content must be text, or the API's blocks`);
  });
  if (callId) {
    const text = parts.map((part) => ("text" in part ? part.text : "")).join("");
    return { role, content: [{ kind: { case: "toolResult", value: { callId, content: text } } }] };
  }
  for (const { id, function: called } of calls ?? []) {
    blocks.push({ kind: { case: "toolCall", value: { id, name: called.name, arguments: called.arguments || "{}" } } });
  }
  return { role, content: blocks };
}
