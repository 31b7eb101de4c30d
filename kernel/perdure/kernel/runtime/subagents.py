"""The messages between a parent session and its children. Each is a command that applies once."""

from dataclasses import replace

from perdure.kernel import events as e
from perdure.kernel.core.commands import Cancel, Log, Send
from perdure.kernel.core.fold import DELEGATION_ID
from perdure.kernel.core.waits.votes import starter_of
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.runtime.open_session import OpenSession
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.messages import Message


async def start_child(effect: Effect) -> None:
    await effect.commit()
    session = effect.session
    child = session.state.children[effect.job.key]
    prompt, created = Message.user(child.prompt), _creation(session, child)
    by = starter_of(session.state, child.call_id)
    try:
        await session.host.send(
            child.session, Send(prompt, "steer", child.traceparent, id=DELEGATION_ID, by=by, creates=created)
        )
    except RefusedError as refusal:
        session.commands.post(Log(e.SubagentCompleted(child.call_id, child.session, "error", str(refusal))))


async def stop_child(effect: Effect) -> None:
    await effect.commit()
    session = effect.session
    child, cancel = session.state.children[effect.job.key], Cancel(reason="its parent was cancelled")
    try:
        # Its start may still be on the way. Taking that command's id first makes it a no-op.
        await session.host.send(
            child.session, replace(cancel, id=DELEGATION_ID, creates=_creation(session, child))
        )
        await session.host.send(child.session, cancel)
    except RefusedError as refusal:
        if refusal.code == "state":  # Otherwise it could never have started, or has been deleted.
            effect.record(e.Diagnostic(f"The subagent was not stopped: {refusal}", "subagent", "warning"))


async def report_to_parent(effect: Effect) -> None:
    """Until this is logged the child has a job to do, so it stays due through any crash."""
    await effect.commit()
    state = effect.session.state
    if state.created and (done := state.last_done):
        text = done.error or done.text
        report = e.SubagentCompleted(
            state.created.parent_call_id,
            effect.session.id,
            done.reason,
            text,
            state.usage,
            state.unmetered_calls,
        )
        try:
            await effect.session.host.send(state.created.ancestors[-1], Log(report))
        except RefusedError as refusal:
            if refusal.code != "not_found":  # Unless the parent has been deleted, the report is still owed.
                raise
    effect.record(e.ParentNotified())


def _creation(session: OpenSession, child: e.SubagentStarted) -> e.SessionCreated:
    parent = session.state.created or e.SessionCreated("")
    ancestors, agents = (*parent.ancestors, session.id), (*parent.ancestor_agents, session.state.agent)
    return e.SessionCreated(
        child.agent,
        ancestors,
        agents,
        child.call_id,
        user=parent.user,
        context=parent.context,
        labels=parent.labels,
    )
