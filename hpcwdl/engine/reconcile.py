"""Works out what became of jobs and elements, from the run's state, a poll's answer and the time.

These functions return decisions and change nothing. `STEPS` run in order after each poll, each on the state
that the earlier ones' decisions have left.
"""

import math
from collections.abc import Iterator

from hpcwdl import timing
from hpcwdl.engine.poller import Answer, Evidence, begun_indexes
from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure
from hpcwdl.report.failure_reasons import explain
from hpcwdl.scheduler.protocol import Ending, JobState
from hpcwdl.scheduler.states import read_ending
from hpcwdl.site.lookup import cluster_retries
from hpcwdl.site.settings import Site
from hpcwdl.store import ledger
from hpcwdl.store.journal import element_name, split_element_name
from hpcwdl.store.state import RunState
from hpcwdl.store.state_parts import Notice, Phase, TrackedJob
from hpcwdl.store.transaction import Decision

FORGOTTEN = Ending(ErrorType.LOST, "the scheduler no longer knows it")
CANCELLED = Ending(ErrorType.CANCELLED)
NOT_LAUNCHED = Ending(ErrorType.NODE_FAILURE, "Slurm could not launch it, as when a Prolog fails")
SCANCELLED = "its jobs were cancelled with scancel"


def confirmed_jobs(state: RunState, answer: Answer, _: Evidence) -> Iterator[Decision]:
    """Record the ids of jobs whose sbatch gave no answer, and the names of jobs that were renamed."""
    for number, (row, *_rest) in answer.rows.items():
        if (job := state.jobs.get(number)) and job.id is None:
            yield Decision(ledger.Submitted(number, row.job.id), f"{row.job.name} was submitted after all")
        if job and row.job.name != (job.renamed or job.intent.name):
            yield Decision(
                ledger.Renamed(number, row.job.name), f"{_named(job)} is now called {row.job.name}"
            )


def ended_helpers(state: RunState, answer: Answer, _: Evidence) -> Iterator[Decision]:
    """Close the helper jobs that have ended or will never start."""
    for job in state.helper_jobs():
        rows = answer.rows.get(job.number, [])
        if stuck := next((row for row in rows if row.stuck), None):
            yield Decision(ledger.Closed(job.number), f"{_named(job)} would never start: {stuck.waiting_for}")
        elif _is_over(job, answer):
            ending = rows[0].ending if rows else FORGOTTEN
            cancelled = bool(job.id) and (not rows or _cause(ending) is ErrorType.CANCELLED)
            yield Decision(ledger.Closed(job.number, cancelled=cancelled), f"{_named(job)} {_ended(ending)}")


def failed_launches(state: RunState, answer: Answer, evidence: Evidence) -> Iterator[Decision]:
    """Record the elements that Slurm could not launch. It holds them, or shows them as cancelled."""
    for job in state.arrays() if not state.stopped else ():
        rows, begun = answer.rows.get(job.number, []), begun_indexes(job)
        for row in (row for row in rows if row.index is not None and row.index not in begun):
            assert row.index is not None
            if row.held or _was_cancelled_by_a_fault(job, row, rows, evidence):
                name = element_name(row.job.id, row.index, 0)
                noticed = ledger.EndSeen(job.number, name, NOT_LAUNCHED, row.node)
                yield Decision(
                    noticed, f"element {row.index} of {_named(job)} {_ended(NOT_LAUNCHED, row.node)}"
                )
        if job.phase is Phase.QUEUED and any(row.held for row in rows):
            yield Decision(ledger.Trimmed(job.number), f"Slurm holds a part of {_named(job)}")


def _was_cancelled_by_a_fault(
    job: TrackedJob, row: JobState, rows: list[JobState], evidence: Evidence
) -> bool:
    if not (row.node and row.index is not None and _cause(row.ending) is ErrorType.CANCELLED):
        return False
    if (text := evidence.log_of(job, row.index)) is not None:
        return _cause(read_ending(text)) is ErrorType.NODE_FAILURE
    # A cancel of the array ends all its elements at once.
    others_go_on = any(each.phase != "ended" and not each.is_ending for each in rows)
    return others_go_on or evidence.is_node_out(row.node) or evidence.was_cancelled_by_slurm(job, row.index)


def ended_elements(state: RunState, answer: Answer, evidence: Evidence) -> Iterator[Decision]:
    """Record how each element ended that began and did not leave by itself."""
    for job in state.arrays():
        rows = {row.index: row for row in answer.rows.get(job.number, ())}
        latest = {_index(name): name for name in sorted(job.elements, key=split_element_name)}
        for name in answer.begun.get(job.number, ()):
            element, index = job.elements[name], _index(name)
            if (element.left and not element.left.troubled) or name in job.notices:
                continue
            row = rows.get(index) if latest[index] == name else None  # else it was requeued
            ending: Ending | None
            if job.number not in answer.unlisted and (row is None or row.phase != "running"):
                ending = _find_ending(job, index, row, evidence)
            else:  # Slurm may call an element completing for long after it was stopped
                ending = read_ending(evidence.log_of(job, index) or "") if element.left or not row else None
            if ending is None:
                continue
            # That the controller forgot a job says nothing about its node.
            node = element.node if ending != FORGOTTEN else ""
            noticed = ledger.EndSeen(job.number, name, ending, node, at_work=element.shards > 0)
            noticed.elapsed = row.running_for if row else 0
            yield Decision(noticed, f"element {index} of {_named(job)} {_ended(ending, node)}")


def stuck_or_cancelled_arrays(state: RunState, answer: Answer, evidence: Evidence) -> Iterator[Decision]:
    """Stop waiting for pending elements that will never start, or that a person has cancelled."""
    for job in state.arrays() if not state.stopped else ():
        rows, begun = answer.rows.get(job.number, []), begun_indexes(job)
        cancelled = [
            row for row in rows if _cause(row.ending) is ErrorType.CANCELLED and row.index not in begun
        ]
        pending = [row for row in rows if row.phase == "pending" and not row.held]
        is_starved = job.intent.avoids_many and _has_waited_too_long(state, job, answer.time)
        lacks_nodes = any(row.stuck or row.lacks_nodes or (is_starved and not begun) for row in pending)
        if job.intent.avoids_nodes and lacks_nodes:
            if job.phase is Phase.QUEUED:
                yield Decision(
                    ledger.AvoidanceLifted(), f"{_named(job)} can get none of the nodes that are not avoided"
                )
                yield Decision(ledger.Trimmed(job.number))
        elif stuck := next((row for row in pending if row.stuck), None):
            yield from _halt(
                state, job, Failure(ErrorType.SUBMIT, f"its job would never start: {stuck.waiting_for}")
            )
            yield Decision(ledger.Trimmed(job.number))
        elif job.cancelled_at_work - job.cancels_outlived > 1 and not answer.live(job):
            yield from _halt_as_cancelled(state, job)
        elif cancelled and job.phase is Phase.QUEUED:
            if evidence.was_trimmed(job):
                yield Decision(ledger.Trimmed(job.number))
            elif begun or any(row.node for row in rows):  # one of its elements may have done it
                yield Decision(ledger.PartlyCancelled(job.number), f"the rest of {_named(job)} was cancelled")
            else:
                yield from _halt_as_cancelled(state, job)


def _has_waited_too_long(state: RunState, job: TrackedJob, now: float) -> bool:
    """Whether an array that avoids nodes has waited so long for another that it should use them after all.

    Not if its calls run or succeed elsewhere, since the avoided nodes are then really bad.
    """
    calls = state.queue_of(job).calls
    if now - job.submitted < timing.NODE_AVOIDED or any(state.calls[call].succeeded for call in calls):
        return False
    return not any(queue.started for queue in state.queues.values() if calls & queue.calls)


def ended_arrays(state: RunState, answer: Answer, evidence: Evidence) -> Iterator[Decision]:
    """Record the arrays that have no element left, and how those without a journal ended."""
    for job in state.arrays():
        if job.phase is not Phase.ENDED and _is_over(job, answer) and not job.alive():
            rows, begun = answer.rows.get(job.number), begun_indexes(job)
            ran = {row.index for row in rows or () if row.node} | begun
            silent = [row.ending for row in rows or () if row.node and row.ending and row.index not in begun]
            # One that exited with 0 has a journal, which is only late. So may one that a stop has killed.
            ending = min(silent, key=lambda each: each.cause is not None, default=None)
            if job.id and not state.stopped and (ending is None or ending.cause):
                ending = _ending_of_silent(job, rows, evidence)
            noticed = ledger.EndSeen(job.number, ending=ending, started=len(ran) if rows else -1)
            rest = f"; an element without a journal {_ended(ending)}" if ending else ""
            yield Decision(noticed, f"{_named(job)} {'has ended' if job.id else 'was never submitted'}{rest}")


STEPS = (
    confirmed_jobs,
    ended_helpers,
    failed_launches,
    ended_elements,
    stuck_or_cancelled_arrays,
    ended_arrays,
)


def _is_over(job: TrackedJob, answer: Answer) -> bool:
    """Whether the poll shows that nothing of the job is pending or running."""
    in_doubt = job.id is None and answer.time - job.since <= timing.UNCONFIRMED_GRACE
    in_doubt |= job.number in answer.unlisted and job.phase is not Phase.TRIMMED and not job.has_all_begun
    rows = answer.rows.get(job.number, ())
    return job.number < answer.job_count and not in_doubt and all(row.phase == "ended" for row in rows)


def _find_ending(job: TrackedJob, index: int, row: JobState | None, evidence: Evidence) -> Ending:
    """How an element ended. The poll, its log and accounting each know endings that the others do not."""
    text = ((logged := evidence.log_of(job, index)) or "").strip()
    ending = row.ending if row else None
    if _cause(ending) in (None, ErrorType.LOST):
        ending = read_ending(text) or ending
    if ending is None:
        ending = next((each.ending for each in evidence.accounting(job) if each.index == index), None)
    if ending and ending.cause is ErrorType.LOST and text:
        return Ending(ending.cause, f"{ending.detail}; its log ends: {text.splitlines()[-1]}")
    # From 23.02, Slurm makes the log's folder on a node that lacks it.
    if ending and ending.cause is ErrorType.LOST and logged is None and "exit code" in ending.detail:
        unshared = "it left no log, so the run's folder may be on a disk that the node does not have"
        return Ending(ending.cause, f"{ending.detail}; {unshared}")
    return ending or FORGOTTEN


def _ending_of_silent(job: TrackedJob, listed: list[JobState] | None, evidence: Evidence) -> Ending | None:
    """What became of the elements that left no journal; None if there is nothing to explain."""
    begun = begun_indexes(job)
    if (first := next((i for i in range(job.intent.elements) if i not in begun), None)) is None:
        return None
    trimmed = job.phase is Phase.TRIMMED or evidence.was_trimmed(job)
    rows = [row for row in listed or evidence.accounting(job) if row.index not in begun]
    for row in rows:
        if _was_cancelled_by_a_fault(job, row, [], evidence):
            return NOT_LAUNCHED
        if row.index is not None and not (trimmed and _cause(row.ending) is ErrorType.CANCELLED):
            return _find_ending(job, row.index, row, evidence)
    if trimmed or (listed and not rows):
        return None
    if evidence.log_of(job, first) is not None:
        return _find_ending(job, first, None, evidence)
    # It never started. Only a controller that lost its state drops a pending job that nobody cancelled.
    by_a_person = rows or job.cancelled_at_work or not evidence.has_restarted_since(job)
    return CANCELLED if by_a_person else FORGOTTEN


def settled_at(job: TrackedJob, element: str, delay: float) -> float:
    """When the last records of an ended element will be visible here, given the filesystem's delay."""
    return -math.inf if job.elements[element].left else _after_grace(job.notices[element], delay)


def _after_grace(notice: Notice, delay: float) -> float:
    ending = notice.ending
    killed = ending and ending.cause and ending != FORGOTTEN and not ending.may_have_gone_on
    return notice.time + (min(delay, timing.KILLED_GRACE) if killed else delay)


def _closable_at(job: TrackedJob, delay: float) -> float:
    assert job.end
    expected = job.end.started if job.end.started >= 0 else job.intent.elements
    complete = job.end.ending is None or len(job.elements) >= expected
    own = -math.inf if complete else _after_grace(Notice(job.since, job.end.ending, ""), delay)
    return max([own, *(settled_at(job, name, delay) for name in job.notices)])


def next_grace_end(state: RunState, now: float, delay: float) -> float:
    """When the next wait for late records ends."""
    moments = []
    for job in state.jobs.values():
        if job.phase is not Phase.CLOSED:
            moments += [settled_at(job, name, delay) for name in job.notices]
        if job.phase is Phase.ENDED:
            moments.append(_closable_at(job, delay))
        elif job.phase is Phase.PARTLY_CANCELLED and state.queue_of(job).waiting:
            moments.append(job.since + delay)
    return min((moment for moment in moments if moment > now), default=math.inf)


def after_grace(state: RunState, now: float, delay: float, site: Site) -> Iterator[Decision]:
    """Close the ended arrays whose records have all had time to show, and whose attempts are judged."""
    busy = {attempt.job for queue in state.queues.values() for attempt in queue.started.values()}
    for job in state.arrays():
        if job.phase is Phase.PARTLY_CANCELLED and now >= job.since + delay:
            yield from _halt_as_cancelled(state, job)
        elif job.end and job.number not in busy and not job.alive() and now >= _closable_at(job, delay):
            yield from _close(state, job, job.end.ending, site)


def _close(state: RunState, job: TrackedJob, silent: Ending | None, site: Site) -> Iterator[Decision]:
    queue = state.queue_of(job)
    if _cause(silent) is ErrorType.CANCELLED and not job.trimmed_itself:
        yield from _halt_as_cancelled(state, job)
    endings = [ending for ending in (*(notice.ending for notice in job.notices.values()), silent) if ending]
    nothing = bool(endings) and not any(element.shards for element in job.elements.values())
    if nothing and queue.failed_arrays >= cluster_retries(site, queue.placement.partition):
        failure = explain(endings[-1], queue.placement.memory, queue.placement.time)
        advice = "; `hpcwdl site check --probe` tests what jobs need" * (failure.error_type is ErrorType.LOST)
        yield from _halt(
            state, job, Failure(failure.error_type, f"it never started: {failure.reason}{advice}")
        )
    yield Decision(ledger.Closed(job.number, nothing), f"{_named(job)} started no shard" * nothing)


def may_be_cancelled(state: RunState, job: TrackedJob) -> bool:
    """Whether a person may have cancelled the array. Late records may yet show that an element did."""
    has_ended_so = job.phase is Phase.ENDED and job.end and _cause(job.end.ending) is ErrorType.CANCELLED
    return bool(state.queue_of(job).waiting and (has_ended_so or job.phase is Phase.PARTLY_CANCELLED))


def was_all_cancelled(state: RunState, answer: Answer, since: float, *, is_only_job: bool = False) -> bool:
    """Whether a person's scancel was meant for the whole run, after which nothing may be submitted.

    `is_only_job` says that the quota is one job, so that cancelling one element cancels all that the run has.
    """
    recent = {target for target, moment in state.cancels.items() if moment >= since}
    of_all = "array" in recent or ("element" in recent and ("helper" in recent or is_only_job))
    return of_all and not answer.has_elements(state)


def _halt_as_cancelled(state: RunState, job: TrackedJob) -> Iterator[Decision]:
    if state.queue_of(job).waiting:
        yield from _halt(state, job, explain(CANCELLED, 0, None))


def _halt(state: RunState, job: TrackedJob, failure: Failure) -> Iterator[Decision]:
    if not (queue := state.queue_of(job)).halted:
        reason = f"queue {queue.number} gets no more arrays after {_named(job)}: {failure.reason}"
        yield Decision(ledger.Halted(queue.number, failure), reason)


def _cause(ending: Ending | None) -> ErrorType | None:
    return ending.cause if ending else None


def _index(element: str) -> int:
    return split_element_name(element)[1]


def _named(job: TrackedJob) -> str:
    return f"job {job.id or 'without an id'} ({job.intent.name})"


def _ended(ending: Ending | None, node: str = "") -> str:
    words = (ending.detail or (ending.cause and ending.cause.value)) if ending else ""
    return f"has ended{f' on {node}' * bool(node)}: {words}"
