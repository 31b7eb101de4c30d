"""Plain message stores, and the adapter that lets an agent use one."""

from collections.abc import Sequence

from perdure.kernel.core.fold import apply
from perdure.kernel.core.history import HISTORY_IMPORTED
from perdure.kernel.events import Compaction, Diagnostic, StoredEvent, TurnEnd
from perdure.kernel.interfaces.strategies import Store
from perdure.kernel.log.checkpointer import MemoryCheckpointer
from perdure.kernel.log.snapshots import load_state
from perdure.kernel.types.messages import Message
from perdure.kernel.types.view import ORIGIN_OF_ROLE, Entry, Splice

_SAVE_AFTER = frozenset({"turn_end", "done", "compaction", "rewound", "forked", "hidden"})


class MemoryStore:
    """A `Store` that lasts as long as the process."""

    def __init__(self) -> None:
        self._sessions: dict[str, list[Message]] = {}

    async def load(self, session: str) -> list[Message] | None:
        return list(self._sessions[session]) if session in self._sessions else None

    async def save(self, session: str, messages: Sequence[Message]) -> None:
        self._sessions[session] = list(messages)


class StoreAdapter(MemoryCheckpointer):
    """A `Checkpointer` over a `Store`: events stay in memory, and messages are saved after each turn.

    Another process gets the conversation, but cannot resume a run that was interrupted, and `list`
    knows only the sessions that this one has used.
    """

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store

    async def append(
        self, session: str, events: Sequence[StoredEvent], expected_head: int | None = None
    ) -> int:
        await self._load(session)
        head = await super().append(session, events, expected_head)
        if any(event.type in _SAVE_AFTER or _ends_an_import(event) for event in events):
            try:
                state, _ = await load_state(self, session)
            except (KeyError, ValueError):
                return head  # Events that no run wrote hold no conversation to save.
            if state.run and state.run.turn and state.run.turn.call_ids:
                apply(state, TurnEnd(state.run.turn.number))
            await self.store.save(session, state.view.messages)
        return head

    async def read(self, session: str, since_seq: int = 0, limit: int | None = None) -> Sequence[StoredEvent]:
        await self._load(session)
        return await super().read(session, since_seq, limit)

    async def head(self, session: str) -> int:
        await self._load(session)
        return await super().head(session)

    async def delete(self, session: str) -> None:
        await super().delete(session)
        await self.store.save(session, [])

    async def _load(self, session: str) -> None:
        if await super().head(session) == 0 and (messages := await self.store.load(session)):
            entries = tuple(Entry(message, ORIGIN_OF_ROLE[message.role]) for message in messages)
            if await super().head(session) == 0:
                await super().append(session, [Compaction((Splice(0, 0, entries),))])


def _ends_an_import(event: StoredEvent) -> bool:
    return isinstance(event, Diagnostic) and event.code == HISTORY_IMPORTED


memory_store = MemoryStore
legacy_store_adapter = StoreAdapter
