"""Which sequences run where. Nothing here touches a device or reads a clock."""

from bisect import insort
from collections import deque
from dataclasses import dataclass, field

from gprm_jax.generate.engine.pages import SPARE_PAGE, PagePool, prefix_keys
from gprm_jax.generate.generator import Completion, Request

NO_FORK = (SPARE_PAGE, SPARE_PAGE)


@dataclass(eq=False)
class Job:
    ticket: int
    request: Request
    context: tuple[int, ...]
    keys: list[bytes]  # of the context but its last token, which starts the decoding
    completions: list[Completion | None]
    rank: int = 0  # in the queue


@dataclass(eq=False)
class Branch:
    """One sample of a job, or one continuation to score."""

    job: Job
    index: int
    limit: int
    forced: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    table: list[int] = field(default_factory=list)
    held: list[int] = field(default_factory=list)
    fork: tuple[int, int] = NO_FORK


@dataclass
class Replica:
    pool: PagePool
    running: list[Branch] = field(default_factory=list)
    unfilled: list[tuple[Branch, int]] = field(default_factory=list)  # pages to prefill, in order


class Scheduler:
    """A branch starts once it is first in the queue, and a slot and all its pages are free."""

    def __init__(self, replicas: int, slots: int, pages: int, page_size: int) -> None:
        self.slots, self.page_size = slots, page_size
        self.replicas = [Replica(PagePool(pages)) for _ in range(replicas)]
        self.waiting: deque[Branch] = deque()

    def queue(self, job: Job, branches: list[Branch]) -> None:
        """What is in the cache goes before newcomers evict it, but only so far that none starve."""
        cached_pages = max(len(replica.pool.find(job.keys)) for replica in self.replicas)
        job.rank = job.ticket - cached_pages * self.slots * len(self.replicas)
        for branch in branches:
            insort(self.waiting, branch, key=lambda branch: branch.job.rank)

    def admit(self) -> None:
        while self.waiting and self._place(self.waiting[0]):
            self.waiting.popleft()

    def retire(self, replica: Replica, branch: Branch) -> None:
        """Free a slot. What the branch wrote stays findable: a verdict is scored after it."""
        cached = (*branch.job.context, *branch.ids)[:-1]
        whole_pages = len(cached) // self.page_size
        replica.pool.remember(prefix_keys(cached, self.page_size)[:whole_pages], branch.table)
        replica.pool.release(branch.held)
        replica.running.remove(branch)

    def cancel(self, ticket: int) -> None:
        self.waiting = deque(branch for branch in self.waiting if branch.job.ticket != ticket)
        for replica in self.replicas:
            for branch in [b for b in replica.running if b.job.ticket == ticket]:
                self.retire(replica, branch)

    def _place(self, branch: Branch) -> bool:
        job = branch.job
        whole_pages = (len(job.context) - 1) // self.page_size
        needed = -(-(len(job.context) - 1 + branch.limit) // self.page_size)
        options = []
        for replica in self.replicas:
            if len(replica.running) < self.slots:
                found = replica.pool.find(job.keys)
                if replica.pool.has_room(found, needed - len(found[:whole_pages])):
                    options.append((replica, found))
        if not options:
            return False
        # A replica that knows most of the prompt, or else the least busy one.
        replica, found = max(
            options, key=lambda o: (2 * len(o[1]) > whole_pages, -len(o[0].running))
        )
        shared = found[:whole_pages]
        fresh = replica.pool.take(found, needed - len(shared))
        branch.table, branch.held = shared + fresh, found + fresh
        if len(found) > whole_pages:  # the prompt's last page is part full: write on in a copy
            branch.fork = (found[-1], fresh[0])
        replica.unfilled += [(branch, page) for page in range(len(found), len(job.keys))]
        replica.pool.remember(job.keys, branch.table)
        replica.running.append(branch)
        return True
