"""The messages between a parent session and its children. Each is a command that applies once."""

import contextlib

from perdure.kernel.commands import Cancel, Log, Send
from perdure.kernel.effect import Effect
from perdure.kernel.errors import RefusedError
from perdure.kernel.events import ParentNotified, SessionCreated, SubagentCompleted
from perdure.kernel.messages import Message


async def start_child(effect: Effect) -> None:
    await effect.commit()
    session = effect.session
    child, parent = session.state.children[effect.job.key], session.state.created or SessionCreated("")
    created = SessionCreated(
        child.agent,
        (*parent.ancestors, session.id),
        (*parent.ancestor_agents, session.state.agent),
        child.call_id,
    )
    prompt, by = Message.user(child.prompt), session.state.started_by
    try:
        await session.host.send(
            child.session, Send(prompt, "steer", child.traceparent, id="delegate", by=by, creates=created)
        )
    except RefusedError as refusal:
        session.commands.post(Log(SubagentCompleted(child.call_id, child.session, "error", str(refusal))))


async def stop_child(effect: Effect) -> None:
    await effect.commit()
    with contextlib.suppress(RefusedError):  # It was never started, or has been deleted.
        await effect.session.host.send(effect.job.key, Cancel(reason="its parent was cancelled"))


async def report_to_parent(effect: Effect) -> None:
    """Until this is logged the child has a job to do, so it stays due through any crash."""
    await effect.commit()
    state = effect.session.state
    if state.created and (done := state.last_done):
        text = done.error or done.text
        report = SubagentCompleted(
            state.created.parent_call_id, effect.session.id, done.reason, text, state.usage
        )
        with contextlib.suppress(RefusedError):  # The parent has been deleted.
            await effect.session.host.send(state.created.ancestors[-1], Log(report))
    effect.record(ParentNotified())
