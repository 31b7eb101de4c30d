/** What narrows the inbox, the record and the list of sessions. Times are Unix time in seconds. */

import { RefusedError } from "./errors.js";

export interface RequestFilter {
  /** Each of these two takes in the subagents below what it names. */
  agent?: string;
  session?: string;
  tool?: string;
  /** Words that must all be there, in any order. */
  search?: string;
}

export interface ApprovalFilter extends RequestFilter {
  askedAfter?: number;
  askedBefore?: number;
  /** List the requests that this token can answer before the others. */
  answerableFirst?: boolean;
}

export interface DecisionFilter extends RequestFilter {
  /** Someone who voted on it. */
  by?: string;
  decision?: "allow" | "deny" | "edited" | "expired" | "withdrawn";
  since?: number;
  until?: number;
}

export interface SessionFilter {
  agent?: string;
  /** A status, or "failed" or "cancelled" for idle sessions whose last run ended so. */
  status?: string;
  /** A session for its subagents, or "" for top-level sessions only. */
  parent?: string;
  /** Words from its messages, in any order, or text in its title or id. */
  search?: string;
  activeAfter?: number;
}

/** Each page of a listing in turn. One that may lack some results is refused. */
export async function* pages<T extends { nextPageToken: string; incomplete: boolean }>(
  read: (pageToken: string) => Promise<T>,
): AsyncGenerator<T> {
  let pageToken = "";
  do {
    const page = await read(pageToken);
    if (page.incomplete) {
      const problem = "the daemon is still reading its logs, so some results would be missing";
      throw new RefusedError("busy", `${problem}; try again shortly`);
    }
    yield page;
    pageToken = page.nextPageToken;
  } while (pageToken);
}
