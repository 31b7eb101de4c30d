/** The TypeScript client of a perdure daemon. The generated messages are in `perdure/v1/*`. */

export { stillNeeded, whyNotApprove } from "./approvers.js";
export { answerEach } from "./batches.js";
export type { Answered, BatchOptions } from "./batches.js";
export { Client } from "./client.js";
export type {
  ApproveOptions,
  CancelOptions,
  CommandOptions,
  FeedbackOptions,
  Input,
  RewindOptions,
  RunOptions,
  SessionOptions,
  SignalOptions,
  UsageOptions,
} from "./client.js";
export type { ClientOptions, Services } from "./connection.js";
export { ClientError, LostEventsError, RefusedError, UnauthenticatedError, UnreachableError } from "./errors.js";
export type { Delta, NestedRequests, StoredEvent, StreamItem } from "./events.js";
export type { ChatMessage } from "./history.js";
export type { ScheduleOptions, Schedules } from "./schedules.js";
export type { ApprovalFilter, DecisionFilter, SessionFilter } from "./search.js";
export type { RunResult } from "./results.js";
export type { EventStream, WatchOptions } from "./stream.js";
export type { ClientTool, ClientToolContext } from "./tools.js";
