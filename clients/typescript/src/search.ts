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
  limit?: number;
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
  /** The id of the user whom it is for. */
  user?: string;
  labels?: Record<string, string>;
  limit?: number;
}

const PAGE_SIZE_MAX = 1000;

/** Up to `limit` items of a listing, each once though it moves between pages. One that may lack some is refused. */
export async function collect<Page extends { nextPageToken: string; incomplete: boolean }, Item extends object>(
  read: (page: { pageToken: string; pageSize: number }) => Promise<Page>,
  itemsOf: (page: Page) => Item[],
  limit = Infinity,
): Promise<Item[]> {
  if (limit !== Infinity && !(Number.isInteger(limit) && limit >= 0)) {
    throw new RefusedError("invalid", `limit must be a whole number, not ${limit}`);
  }
  const found = new Map<unknown, Item>();
  let pageToken = "";
  while (found.size < limit) {
    const page = await read({ pageToken, pageSize: Math.min(limit - found.size, PAGE_SIZE_MAX) });
    if (page.incomplete) {
      const problem = "the daemon is still reading its logs, so some results would be missing";
      throw new RefusedError("busy", `${problem}; try again shortly`);
    }
    for (const item of itemsOf(page)) found.set("id" in item ? item.id : item, item);
    if (!(pageToken = page.nextPageToken)) break;
  }
  return [...found.values()];
}
