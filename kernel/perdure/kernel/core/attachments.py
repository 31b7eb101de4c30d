"""Which of a session's documents belong in its workspace, and which of those have been put there.

`State.attachments` says so for each, by its event and its path.
"""

from dataclasses import replace

from perdure.kernel import events as e
from perdure.kernel.core.state import State, remember
from perdure.kernel.types.documents import attachment_path
from perdure.kernel.types.messages import DocumentBlock, Message


def with_paths(state: State, message: Message) -> Message:
    """Give each document the place in the workspace that is next in turn."""
    content, number = list(message.content), state.documents_received
    for index, block in enumerate(content):
        if isinstance(block, DocumentBlock):
            number += 1
            content[index] = replace(block, path=attachment_path(number, block.name))
    return Message(message.role, tuple(content))


def receive(state: State, message: Message) -> None:
    for document in message.documents:
        state.documents_received += 1
        if document.path:
            remember(state.attachments, (state.seq, document.path), False)


def follow_workspace(state: State, event: e.WorkspaceChanged) -> None:
    """A document that the agent deletes stays deleted. One that a restore takes away is due again."""
    is_settled = {change.path: not (change.deleted and event.baseline) for change in event.changes}
    for seq, path in state.attachments:
        if path in is_settled:
            state.attachments[seq, path] = is_settled[path]


def hide(state: State, seq: int) -> None:
    state.attachments = {key: placed for key, placed in state.attachments.items() if key[0] != seq}


def rewind(state: State, event: e.Rewound) -> None:
    kept = {key: placed for key, placed in state.attachments.items() if key[0] <= event.to_seq}
    for entry in (entry for splice in event.splices for entry in splice.entries):  # A rewind can be undone.
        for document in entry.message.documents:
            if document.path:
                kept.setdefault((entry.seq, document.path), False)
    state.attachments = kept


def attachments_due(state: State) -> list[tuple[int, str]]:
    """The event and path of each document that the model has been given, and that the workspace lacks."""
    queued = {each.entry.seq for each in state.queue}
    return [key for key, placed in state.attachments.items() if not placed and key[0] not in queued]
