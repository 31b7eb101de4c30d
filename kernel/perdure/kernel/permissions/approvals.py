"""Whether a person's earlier answer covers a call as it has been prepared now."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from perdure.kernel.core.state import Call, Shown, State
from perdure.kernel.core.waits.approval import call_digest
from perdure.kernel.interfaces.tool import PreparedCall, fingerprint
from perdure.kernel.tools.arguments import as_shown, completed, same_but_for_spelling
from perdure.kernel.tools.prepared import with_input
from perdure.kernel.types.redaction import Redactor
from perdure.kernel.types.text import parse_object, same_json


class Approved(NamedTuple):
    """A call as people approved it, and their approval."""

    prepared: PreparedCall
    approval: Shown


def as_approved(
    call: Call, approvals: Sequence[Shown], prepared: PreparedCall, redactors: Sequence[Redactor]
) -> Approved | None:
    """The call under the latest of `approvals` that covers it, or `None` if none does."""
    version, digest = fingerprint(prepared.tool), call_digest(prepared.call)
    approvals = [each for each in reversed(approvals) if each.fingerprint in ("", version)]
    if exact := next((approval for approval in approvals if approval.digest == digest), None):
        return Approved(prepared, exact)
    found = ((as_seen(call, prepared, it, redact), it) for it in approvals for redact in redactors)
    return next((Approved(seen, approval) for seen, approval in found if seen), None)


def as_seen(call: Call, prepared: PreparedCall, shown: Shown, redact: Redactor) -> PreparedCall | None:
    """The call with the values that a person saw, or `None` if it cannot have them.

    A default factory or a validator may give another value on each pass, and then the one that was shown
    is put back. What middleware has changed is not, since that could undo a guard.
    """
    seen, sent, input = parse_object(shown.arguments), parse_object(prepared.sent), prepared.call.input
    if not shown.fingerprint:  # Release 0.1.0 showed the arguments as they were sent.
        expected = parse_object(shown.edit) if shown.edit else seen
        is_same = call_digest(replace(prepared.call, arguments=prepared.sent)) == shown.digest
        is_same |= same_but_for_spelling(expected, redact(sent)) and prepared.call.name == call.call.name
        return prepared if is_same else None
    masked = redact(input)
    if shown.edit:
        return prepared if same_but_for_spelling(parse_object(shown.edit), masked, seen) else None
    logged = call.call.input
    rewritten = {key for key in sent.keys() | logged.keys() if not same_json(sent.get(key), logged.get(key))}
    restored = with_input(
        prepared, as_shown(input, masked, {key: seen[key] for key in seen.keys() - rewritten})
    )
    if call_digest(restored.call) == shown.digest:
        return restored
    hides_a_rewrite = any(masked.get(key) != input.get(key) for key in rewritten)
    return restored if same_json(redact(restored.call.input), seen) and not hides_a_rewrite else None


def is_always_allowed(state: State, prepared: PreparedCall) -> bool:
    if not state.always_allowed:
        return False
    call, versions = prepared.call, ("", fingerprint(prepared.tool))
    keys, sent = [call.name, call_digest(call)], parse_object(prepared.sent)
    # An edit, like an approval by release 0.1.0, names a call as it was sent. But 500 cents that were shown
    # are not 500 euros that are sent.
    digest, input = call_digest(replace(call, arguments=prepared.sent)), call.input
    if not state.always_allowed.get(digest) or same_but_for_spelling(completed(sent, input, input), input):
        keys.append(digest)
    return any(state.always_allowed.get(key) in versions for key in keys)


def why_asked_again(state: State, call: Call, prepared: PreparedCall, approval: Shown | None) -> str:
    """A note for the approver, if an earlier answer seemed to settle this call."""
    name, version = prepared.call.name, fingerprint(prepared.tool)
    if approval and approval.edit:
        before, after = parse_object(approval.arguments), parse_object(approval.edit)
        changed = [key for key in before | after if not same_json(before.get(key), after.get(key))]
        what = f" ({', '.join(changed)})" if changed else ""
        return (
            f"{approval.last_voter.name or 'Someone'} edited this call{what}, so earlier votes do not count."
        )
    if approval:
        return "The rules have changed since this call was approved, so it needs more approvals."
    if call.approvals and call.approvals[-1].fingerprint not in ("", version):
        return f"The tool {name} has changed since this call was approved, so it needs approval again."
    if call.approvals and call.approvals[-1].edit:
        return (
            "The tool would not get the edited arguments as they were written. These are what it would get."
        )
    if call.approvals:
        return "The arguments have changed since this call was approved, so it needs approval again."
    if is_always_allowed(state, prepared):
        return "It was always allowed, but that does not lift a rule that names approvers or a quorum."
    if any(key in state.always_allowed for key in (name, call_digest(prepared.call))):
        return f"The tool {name} has changed since it was always allowed, so it needs approval again."
    return ""
