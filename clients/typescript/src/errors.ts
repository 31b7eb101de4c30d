import { Code, ConnectError } from "@connectrpc/connect";

import { ErrorInfoSchema } from "./gen/google/rpc/error_info_pb.js";

/** The client is set up wrongly or the daemon failed. Also the base of the errors below. */
export class ClientError extends Error {
  override name = this.constructor.name;
}

/** No daemon answered at first, or none came back in time. A command may or may not have applied. */
export class UnreachableError extends ClientError {}

/** The daemon was given no token, or one that it does not accept. */
export class UnauthenticatedError extends ClientError {}

/** A stream has shown events that the log no longer has. Read the session again from its start. */
export class LostEventsError extends ClientError {}

/** The daemon said no, and nothing changed. */
export class RefusedError extends ClientError {
  constructor(
    /** "invalid", "not_found", "busy", "answered", "limit", "forbidden" or "state". */
    readonly code: string,
    message: string,
    /** For "answered": the `decision`, and who it was `by`. */
    readonly details: Record<string, string> = {},
  ) {
    super(message);
  }
}

const TRANSIENT = [Code.Unavailable, Code.Canceled, Code.DeadlineExceeded];

/** The error to throw, or nothing if the same call may succeed later or on another replica. */
export function lastingError(error: ConnectError, address: string): ClientError | undefined {
  if (error.rawMessage.startsWith("serialize binary")) return new RefusedError("invalid", error.rawMessage);
  if (error.code === Code.Unauthenticated) {
    return new UnauthenticatedError(
      `The daemon at ${address} needs a token that it accepts. Set PERDURE_TOKEN.`,
    );
  }
  if (error.code === Code.DataLoss && error.metadata.has("grpc-status")) {
    return new LostEventsError(error.rawMessage);
  }
  if (TRANSIENT.includes(error.code)) return undefined;
  const info = error.findDetails(ErrorInfoSchema).find((detail) => detail.domain === "perdure");
  if (info) return new RefusedError(info.reason.toLowerCase(), error.rawMessage, info.metadata);
  if (error.code === Code.ResourceExhausted) return new RefusedError("limit", error.rawMessage);
  // A broken connection comes under many codes. What marks it is that the daemon sent no status.
  if (!error.metadata.has("grpc-status")) return undefined;
  return new ClientError(`The daemon at ${address} failed: ${error.rawMessage}`, { cause: error });
}
