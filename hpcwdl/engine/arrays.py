"""Keeps one rule: while a queue has unclaimed shards and too few elements, submit more."""

import math
import time

from msgspec.structs import replace

from hpcwdl.engine import quota
from hpcwdl.engine.book import Book
from hpcwdl.engine.census import Census
from hpcwdl.engine.context import Context
from hpcwdl.engine.inquest import Inquest
from hpcwdl.engine.jobs import Jobs
from hpcwdl.engine.verdicts import Verdicts
from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure
from hpcwdl.scheduler.protocol import Full, Refused, Unreachable
from hpcwdl.site.placement import node_settings
from hpcwdl.store.manifest import Manifest
from hpcwdl.store.tally import WHOLE_JOB, JobTally, QueueTally

# Shards that trickle in gather for a time that doubles with each recent array of their queue.
_FIRST_GATHERING = 0.5
_LONGEST_GATHERING = 30
_RECENT = 300
_CENSUS_TRUSTED = 2
_EXPLANATION_SECONDS = 10
_SHUNNED_SECONDS = 3600
_ELEMENTS_AFTER_A_STRIKE = 4


class Arrays:
    def __init__(
        self, context: Context, book: Book, census: Census, jobs: Jobs, verdicts: Verdicts, inquest: Inquest
    ) -> None:
        self._context = context
        self._tally = book.tally
        self._reader = book.reader
        self._census = census
        self._jobs = jobs
        self._verdicts = verdicts
        self._inquest = inquest
        self._wanting_since: dict[int, float] = {}
        self._dismissed: set[tuple[int, int]] = set()
        self._fits = math.inf  # elements that a quota of unknown size was last seen to take
        self._full_until = 0.0
        self._full_pause = 2.0
        self.due = math.inf
        self.short = False  # some shards have no element in sight
        self.starved = False  # because of a quota
        self.full_because = "the job quota is full"

    def by_queue(self) -> dict[int, list[JobTally]]:
        found: dict[int, list[JobTally]] = {}
        for job in self._tally.jobs.values():
            if job.intent.queue is not None and not job.closed:
                found.setdefault(job.intent.queue, []).append(job)
        return found

    def clear_away(self) -> None:
        """Deal with the shards that no element will take, and the elements that no shard needs."""
        jobs = self.by_queue()
        others_wait = any(queue.waiting for queue in self._tally.queues.values())
        for queue in list(self._tally.queues.values()):
            if queue.number in jobs:
                if not queue.waiting:
                    self.release(queue, jobs[queue.number], dismiss=others_wait)
            elif queue.waiting and queue.halted:
                self._verdicts.fail_waiting(queue, queue.halted)
            elif queue.waiting:
                # Their elements died between drawing them and saying so.
                for position in self._passed_over(queue):
                    self._verdicts.requeue(queue, position, alone=queue.alone)

    def release(self, queue: QueueTally, jobs: list[JobTally], *, dismiss: bool) -> None:
        for job in jobs:
            if job.id and not job.trimmed and (self._census.coming(job) or self._was_requeued(job)):
                self._jobs.trim(job)
        if dismiss and (queue.number, queue.end) not in self._dismissed:
            self._dismissed.add((queue.number, queue.end))
            self._reader.queue(queue.number).dismiss(queue.end)

    def _was_requeued(self, job: JobTally) -> bool:
        rows = self._census.rows.get(job.intent.name, ())
        return bool(job.notices) and any(row.phase == "pending" for row in rows)

    def _passed_over(self, queue: QueueTally) -> list[int]:
        passed, batch, drawn = [], range(0), range(0)
        for position in queue.waiting:
            if position not in batch:
                batch = queue.batch_of(position)
                drawn = self._reader.queue(queue.number).drawn(batch)
            if position not in drawn:
                break
            passed.append(position)
        return passed

    def supply(self, *, gather: bool, seconds: float) -> None:
        deadline = time.time() + seconds
        self.due, self.short, self.starved = math.inf, False, False
        jobs, unclear_until = self.by_queue(), self.unclear_until()
        gather &= any(queue.started for queue in self._tally.queues.values())
        wanting, self._wanting_since = self._wanting_since, {}
        for queue in list(self._tally.queues.values()):
            wanted = self._wanted(queue, jobs.get(queue.number, []))
            if wanted <= 0:
                continue
            self._wanting_since[queue.number] = since = wanting.get(queue.number, time.time())
            full_array = wanted >= self._context.cluster.max_array_size
            due = max(unclear_until, self._gathered_at(queue, since) if gather and not full_array else 0)
            if time.time() >= max(due, self._full_until):
                wanted = self._submit(
                    queue, min(wanted, len(queue.waiting) - len(self._passed_over(queue))), deadline
                )
            else:
                self.due = min(self.due, max(due, self._full_until))
                self.starved |= self._full_until > due
            self.short |= wanted > 0

    def unclear_until(self) -> float:
        """While signals are unexplained, more elements might revive what a user is cancelling."""
        signalled = (
            element.left.time + _EXPLANATION_SECONDS
            for job in self._tally.jobs.values()
            for name, element in job.elements.items()
            if element.left and element.left.troubled and name not in job.notices
        )
        return max([self._inquest.scancels.quiet_at, *signalled])

    def _wanted(self, queue: QueueTally, jobs: list[JobTally]) -> int:
        # An array that has ended but is not yet closed may have results that show late.
        if queue.halted or not queue.waiting or any(WHOLE_JOB in job.notices for job in jobs):
            return 0
        idle = sum(element.idle for job in jobs for element in job.alive().values())
        return len(queue.waiting) - idle - sum(map(self._census.coming, jobs))

    def _gathered_at(self, queue: QueueTally, since: float) -> float:
        recent = [moment for moment in queue.submissions if moment > since - _RECENT]
        pause = min(_FIRST_GATHERING * 2.0 ** len(recent), _LONGEST_GATHERING)
        return max([since + _FIRST_GATHERING, *(moment + pause for moment in recent[-1:])])

    def _submit(self, queue: QueueTally, wanted: int, deadline: float) -> int:
        """Returns how many are still wanted."""
        if queue.strikes:
            wanted = min(wanted, _ELEMENTS_AFTER_A_STRIKE - self._live_elements(queue.number))
        while wanted > 0 and not queue.halted and not self._census.unreachable:
            if time.time() > deadline:
                self.due = 0
                break
            size, throttle = self._size(queue, wanted)
            if size <= 0:
                break
            if self._submit_one(queue, size, throttle):
                wanted -= size
            elif self._full_until > time.time():
                break
        return wanted

    def _size(self, queue: QueueTally, wanted: int) -> tuple[int, int | None]:
        """The next array's elements, and how many of them may run at once."""
        size = int(min(wanted, self._context.cluster.max_array_size, self._fits))
        limit, throttle = self._context.info.max_parallel, None
        if limit:
            arrays = [job for jobs in self.by_queue().values() for job in jobs]
            widths = (min(job.intent.max_parallel or limit, self._elements(job)) for job in arrays)
            throttle = limit - sum(widths)
            # A narrow throttle would outlast the arrays that it makes room for.
            size = size if throttle == limit else min(size, throttle)
        if size > 0:
            size = int(min(size, self._room(), self._room_in(queue.placement.partition)))
            self.starved |= size <= 0
        return size, throttle

    def _room(self) -> int:
        def room() -> int:
            busy = self._census.has_elements(self._tally)
            return quota.room(
                self._context, self._census, as_helper=self._context.helper is not None, has_elements=busy
            )

        if self._context.job_limits and time.time() - self._census.taken > _CENSUS_TRUSTED and room() > 0:
            self._census.take()
        return room()

    def _room_in(self, partition: str) -> float:
        queues = (queue for queue in self._tally.queues.values() if queue.placement.partition == partition)
        return quota.room_in(
            self._context, partition, lambda: sum(self._live_elements(q.number) for q in queues)
        )

    def _elements(self, job: JobTally) -> int:
        return len(job.alive()) + self._census.unstarted(job)

    def _live_elements(self, queue: int) -> int:
        return sum(map(self._census.live, self.by_queue().get(queue, [])))

    def _submit_one(self, queue: QueueTally, size: int, throttle: int | None) -> bool:
        try:
            self._jobs.submit_array(self._manifest(queue, size), throttle, self._shunned_nodes())
        except Refused as error:
            self._inquest.halt(queue, Failure(ErrorType.SUBMIT, str(error)))
            self.due = 0
        except Full as error:
            self._fits = max(1, size // 2)
            if size == 1:
                self._full_pause = min(2 * self._full_pause, 60)
                self.due = self._full_until = time.time() + self._full_pause
                self.starved, self.full_because = True, str(error)
        except Unreachable:
            pass
        else:
            self._full_pause, self._fits = 2, 2 * self._fits
            return True
        return False

    def _shunned_nodes(self) -> tuple[str, ...]:
        since, enough = time.time() - _SHUNNED_SECONDS, self._context.site.retries.node_failures
        failures = sorted(self._tally.node_failures.items())
        return tuple(node for node, times in failures if len(times) >= enough and max(times.values()) > since)

    def _manifest(self, queue: QueueTally, size: int) -> Manifest:
        start = next(iter(queue.waiting))
        covered = self._live_elements(queue.number) and queue.homes_end in queue.waiting
        home = queue.homes_end if covered else start
        settings = node_settings(self._context.site, queue.placement.partition)
        if queue.alone:
            settings = replace(settings, pack_window=0)
        if not self._context.info.chained:
            settings = replace(settings, linger=0)
        name = self._jobs.next_name(queue.waiting[home].call)
        executor = self._context.info.executor
        return Manifest(name, executor, queue.number, start, home, size, queue.placement, settings)
