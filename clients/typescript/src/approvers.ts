/** Who has yet to approve a request, and whether a token's holder may. The daemon has the last word. */

import type { PendingRequest } from "./gen/perdure/v1/approvals_pb.js";
import type { Requirement } from "./gen/perdure/v1/events_pb.js";
import type { Token } from "./gen/perdure/v1/tokens_pb.js";

/** Who has yet to approve, as in "1 more from finance or managers, and 1 from legal". Empty if nobody. */
export function stillNeeded(requirements: Requirement[]): string {
  const parts = requirements
    .filter((it) => missing(it) > 0)
    .map((it) => `${missing(it)}${it.voters.length ? " more" : ""} from ${either(groupsOf(it)) || "any approver"}`);
  return [...new Set(parts)].join(", and ");
}

/** Why an approval with `token` would be refused, or "" if it would count. */
export function whyNotApprove(request: PendingRequest, token: Token): string {
  const kind = request.event?.kind;
  if (kind?.case !== "approvalRequest" && kind?.case !== "inputRequest") return "this kind of request is not known";
  const isQuestion = kind.case === "inputRequest" && kind.value.kind === "question";
  const isSelf = (name: string) => name.toLowerCase() === token.name.toLowerCase();
  if (!token.roles.some((role) => role === "admin" || role === "approve" || (isQuestion && role === "run"))) {
    return "it needs the role approve, which your token lacks";
  }
  if (kind.value.secondPerson && peopleIn(kind.value.startedBy).some(isSelf)) {
    return `${token.name} started this run, so someone else must approve`;
  }
  const restricting = request.requirements.filter((it) => it.approvers.length > 0 || it.quorum > 1);
  const counts = (it: Requirement) =>
    missing(it) > 0 &&
    !it.voters.some((voter) => isSelf(voter.name)) &&
    (!it.approvers.length || groupsOf(it).some((group) => token.groups.includes(group)));
  if (!restricting.length || restricting.some(counts)) return "";
  return `an approval by ${token.name} would add nothing to this request: it still needs ${stillNeeded(restricting)}`;
}

/** Everyone whom an event's `by` credits: one name, or a user and the token that acted for them. */
function peopleIn(by: string): string[] {
  return /^(.*\)) via ([^ ]*)$/s.exec(by)?.slice(1) ?? [by];
}

function missing({ quorum, voters }: Requirement): number {
  return quorum - voters.length;
}

function groupsOf({ approvers, escalate, escalated }: Requirement): string[] {
  const added = escalate.slice(0, escalated).flatMap((step) => step.to);
  return approvers.length ? [...new Set([...approvers, ...added])] : [];
}

function either(names: string[]): string {
  return [names.slice(0, -1).join(", "), ...names.slice(-1)].filter(Boolean).join(" or ");
}
