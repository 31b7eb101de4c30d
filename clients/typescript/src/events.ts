/** The generated events, flattened so that a `switch` on `type` narrows them. */

import type { PendingRequest } from "./gen/perdure/v1/approvals_pb.js";
import type * as pb from "./gen/perdure/v1/events_pb.js";

type Flat<Kind> = Kind extends { case: infer Type extends string; value: infer Fields }
  ? { type: Type } & Fields
  : never;

/** An entry of the log. A kind from a newer daemon has the type "unknown". */
export type StoredEvent = Pick<pb.Event, "seq" | "time" | "fullBytes"> &
  (Flat<pb.Event["kind"]> | { type: "unknown" });

/** More of a reply that is still being written. When `callSeq` changes, start the text afresh. */
export type Delta = Flat<pb.Delta["kind"]>;

/** All that the session's subagents, at any depth, are now waiting for. */
export interface NestedRequests {
  type: "nestedRequests";
  requests: PendingRequest[];
}

export type StreamItem = StoredEvent | Delta | NestedRequests;

export function toStoredEvent({ seq, time, fullBytes, kind }: pb.Event): StoredEvent {
  return { type: kind.case ?? "unknown", seq, time, fullBytes, ...kind.value } as StoredEvent;
}
