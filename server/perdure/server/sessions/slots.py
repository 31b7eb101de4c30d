"""How many more sessions this replica may run, in all and for each tenant."""

from collections import Counter

from perdure.server.access import DEFAULT_TENANT
from perdure.server.sessions import shares
from perdure.server.sessions.crash_loops import CrashLoopDetector
from perdure.storage.replicas.lease import Lease


class Slots:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.crash_loops = CrashLoopDetector()
        self.draining = False
        self.shared = False  # Whether there is more than one tenant. A sole tenant may take every slot.
        self.ran_out = False  # Whether work may have been left for want of a slot.
        self.running = Counter[str]()  # By tenant.
        self.reserved: set[Lease] = set()  # A command that is under way may claim each of these.
        self.being_claimed = 0
        self.woken: set[Lease] = set()  # Those running that were claimed from their sleep.

    def free(self) -> int:
        taken = self.running.total() + len(self.reserved) + self.being_claimed
        free = 0 if self.draining or self.crash_loops.isolated else self.capacity - taken
        self.ran_out |= free <= 0
        return free

    def free_for_sleepers(self) -> int:
        """Any number of timers can fall due together, so they leave a tenth of the slots to other runs."""
        free = min(self.free(), self.capacity - self.capacity // 10 - len(self.woken))
        self.ran_out |= free <= 0
        return free

    def reserve(self, lease: Lease) -> bool:
        """Hold a slot for a session that a command may claim, if its tenant's share allows."""
        self.shared |= lease.tenant != DEFAULT_TENANT
        if lease not in self.reserved:
            share = self.free()
            if self.shared:  # A claim that is under way may bring only this tenant's sessions.
                share = shares.share_of(self._held()[lease.tenant] + self.being_claimed, share, self.capacity)
            if share > 0:
                self.reserved.add(lease)
            self.ran_out |= share <= 0
        return lease in self.reserved

    def offer(self) -> shares.Offer:
        if not self.shared:
            return shares.Offer(self.free(), [], [])
        offer = shares.offer(self._held(), self.free(), self.capacity)
        self.ran_out |= bool(offer.barred)
        return offer

    def excludes(self, lease: Lease) -> bool:
        """Whether this replica must leave the session to others, for now or for good."""
        return self.draining or self.crash_loops.isolated not in (None, lease)

    def _held(self) -> Counter[str]:
        return self.running + Counter(lease.tenant for lease in self.reserved)
