"""The engine's decisions, as functions of a state, the scheduler's rows and the time."""

import math

import msgspec
import pytest

from hpcwdl import timing
from hpcwdl.engine import bad_nodes, reconcile, retry, submission
from hpcwdl.engine.enqueue import make_spec
from hpcwdl.engine.helper_schedule import next_start
from hpcwdl.engine.poller import Answer, InQueue
from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure, Request, Shard
from hpcwdl.scheduler.protocol import Ending, JobRef, JobState, Placement, Start
from hpcwdl.site.settings import Site
from hpcwdl.store import journal, ledger
from hpcwdl.store.queue import Tries
from hpcwdl.store.state import RunState
from hpcwdl.store.state_parts import Phase
from hpcwdl.units import GIB

PLACEMENT = Placement("short", 1, GIB, 600)
ARRAY = JobRef("7", "t-0")
DELAY = 60


class NoEvidence:
    restarted = False

    def log_of(self, job, index):
        return None

    def accounting(self, job):
        return []

    def is_node_out(self, node):
        return False

    def was_cancelled_by_slurm(self, job, index):
        return False

    def was_trimmed(self, job):
        return False

    def has_restarted_since(self, job):
        return self.restarted


def spec(index=0, tries=Tries(), **fields):  # noqa: B008
    return make_spec(Shard(f"t[{index}]", "t", "t", "wdl", "t", (index,), **fields), "", tries, ())


class Case:
    """A run with one array for its shards."""

    def __init__(self, shards=2, elements=2, confirmed=True):
        self.state, self.evidence = RunState(), NoEvidence()
        self.apply(ledger.QueueOpened(0, PLACEMENT, False), ledger.Submitting(0, ARRAY.name, 0, elements))
        self.state.add_specs(ledger.Queued(0, 0, shards), [spec(index) for index in range(shards)])
        self.apply(*[ledger.Submitted(0, ARRAY.id)] * confirmed)
        self.job, self.queue = self.state.jobs[0], self.state.queues[0]
        self.against_nodes = bad_nodes.NodeEvidence(self.state, lambda _: 9)

    def apply(self, *events, at=0):
        for event in events:
            self.state.apply(event, ledger.Entry(0, clock=at))

    def report(self, index, *records):
        self.state.add_reports(self.job, f"{index}.7.0", [journal.Began(0), *records], 1)

    def answer(self, *rows, at=0):
        return Answer(at, {0: list(rows)} if rows else {}, {0: list(self.job.elements)}, job_count=1)

    def poll(self, *rows, at=0):
        for step in reconcile.STEPS:
            before = msgspec.msgpack.encode(self.state)
            decisions = list(step(self.state, self.answer(*rows, at=at), self.evidence))
            assert msgspec.msgpack.encode(self.state) == before
            self.apply(*(decision.event for decision in decisions), at=at)

    def judgements(self, at):
        return list(
            retry.judgements(self.state, lambda job, name: at >= reconcile.settled_at(job, name, DELAY))
        )

    def pass_time(self, to):
        self.apply(*[each.event for each in reconcile.after_grace(self.state, to, DELAY, Site())], at=to)


def ended(index, cause=None, node="c1"):
    return JobState(ARRAY, "ended", index, node=node, ending=Ending(cause))


@pytest.mark.parametrize(
    ("cause", "patience", "blamed"),
    [
        (ErrorType.PREEMPTED, timing.KILLED_GRACE, ErrorType.PREEMPTED),
        (ErrorType.TIMEOUT, timing.KILLED_GRACE, ErrorType.TIMEOUT),
        (None, DELAY, ErrorType.LOST),
    ],
)
def test_a_dead_element_is_judged_once_its_last_record_would_have_shown(cause, patience, blamed):
    case = Case(1, 1)
    case.report(0, journal.Started(0, 0))
    case.poll(ended(0, cause), at=100)
    assert reconcile.next_grace_end(case.state, 100, DELAY) == 100 + patience
    assert case.judgements(99 + patience) == []
    assert [judgement.failure.error_type for judgement in case.judgements(100 + patience)] == [blamed]


@pytest.mark.parametrize("stopped", [False, True])
def test_a_late_journal_is_awaited_even_beside_a_killed_element_and_in_a_cancelled_run(stopped):
    case = Case()
    case.apply(*[ledger.Stopped("cancelled", True)] * stopped)
    case.poll(ended(0, ErrorType.LOST), ended(1))
    case.pass_time(DELAY - 1)
    assert case.job.phase is Phase.ENDED
    case.pass_time(DELAY)
    assert case.job.phase is Phase.CLOSED


def test_a_shard_that_shared_its_elements_time_runs_again_alone_and_for_free():
    case = Case(2, 1)
    case.report(
        0, journal.Started(1, 0), journal.Finished(50, 0), journal.Started(50, 1), journal.Left(600, True)
    )
    case.poll(ended(0, ErrorType.TIMEOUT))
    [judgement] = case.judgements(0)
    assert (judgement.position, judgement.failure, judgement.alone) == (1, None, True)
    assert retry.next_attempt(spec(1), judgement, Site(), case.against_nodes)[1] == Tries(serial=1)


@pytest.mark.parametrize(
    ("cause", "tries", "expected"),
    [
        (ErrorType.OUT_OF_MEMORY, Tries(), Request(memory=2 * GIB)),
        (ErrorType.TIMEOUT, Tries(), Request(time=1200)),
        (ErrorType.COMMAND_FAILED, Tries(cluster=3), Request()),
        (ErrorType.COMMAND_FAILED, Tries(own=1), None),
        (ErrorType.NODE_FAILURE, Tries(own=1, cluster=2), Request()),
        (ErrorType.NODE_FAILURE, Tries(cluster=3), None),
        (ErrorType.CANCELLED, Tries(), None),
    ],
)
def test_each_cause_draws_on_its_own_budget(cause, tries, expected):
    case = Case()
    judgement = retry.Judgement(case.queue, 0, Failure(cause, ""))
    following = retry.next_attempt(spec(0, tries, max_retries=1), judgement, Site(), case.against_nodes)
    assert (following and following[0].request) == expected


def test_an_unanswered_sbatch_is_found_by_name_or_given_up_later():
    found, missing = Case(confirmed=False), Case(confirmed=False)
    found.poll(JobState(ARRAY, "pending", count=2))
    assert (found.job.id, found.job.phase) == ("7", Phase.QUEUED)
    missing.poll(at=timing.UNCONFIRMED_GRACE)
    assert missing.job.phase is Phase.SUBMITTING
    missing.poll(at=timing.UNCONFIRMED_GRACE + 1)
    assert missing.job.phase is Phase.ENDED


@pytest.mark.parametrize("restarted", [False, True])
def test_a_pending_array_that_vanished_was_cancelled_unless_the_controller_restarted(restarted):
    case = Case()
    case.evidence.restarted = restarted
    case.poll()
    case.pass_time(DELAY)
    assert reconcile.was_all_cancelled(case.state, case.answer(), 0) != restarted
    assert [wanted for _, wanted in submission.queues_short_of_elements(case.state, case.answer())] == [
        2
    ] * restarted


@pytest.mark.parametrize("is_ending", [False, True])
def test_an_element_cancelled_in_its_prolog_ends_nothing_while_others_go_on(is_ending):
    case = Case(3, 3)
    case.poll(ended(0, ErrorType.CANCELLED), JobState(ARRAY, "running", 1, node="c1", is_ending=is_ending))
    assert reconcile.may_be_cancelled(case.state, case.job) == is_ending
    case.pass_time(DELAY)
    assert (case.queue.halted is not None) == is_ending


@pytest.mark.parametrize("together", [False, True])
def test_two_cancelled_elements_mean_their_array_only_if_it_did_no_work_in_between(together):
    case = Case(9, 3)
    for index in range(3):
        case.report(index, journal.Started(1, index))
    running = [JobState(ARRAY, "running", index, node="c1") for index in (1, 2)]
    if not together:
        case.poll(ended(0, ErrorType.CANCELLED), *running)
    case.report(2, journal.Finished(2, 2), journal.Left(2))
    case.poll(ended(0, ErrorType.CANCELLED), ended(1, ErrorType.CANCELLED), ended(2), at=900)
    assert (case.queue.halted is not None) == together


def test_an_array_that_would_never_start_halts_its_queue():
    case = Case()
    case.poll(JobState(ARRAY, "pending", count=2, waiting_for="too long", stuck=True))
    assert (case.queue.halted.error_type, case.job.phase) == (ErrorType.SUBMIT, Phase.TRIMMED)


def test_elements_are_wanted_for_shards_that_none_in_sight_will_take():
    case = Case(5, 2)
    assert [wanted for _, wanted in submission.queues_short_of_elements(case.state, case.answer())] == [3]
    case.report(0, journal.Started(0, 0), journal.Finished(1, 0), journal.Idle(1))
    assert [wanted for _, wanted in submission.queues_short_of_elements(case.state, case.answer())] == [2]


def test_pending_elements_are_surplus_once_every_shard_is_claimed():
    case = Case(1, 2)
    assert list(submission.surplus(case.state, case.answer())) == []
    case.report(0, journal.Started(0, 0))
    assert [each.event for each in submission.surplus(case.state, case.answer())] == [ledger.Trimmed(0)]


@pytest.mark.parametrize(("quota", "used", "room"), [(10, 3, 5), (4, 2, 1), (4, 4, 0)])
def test_a_quota_keeps_room_for_helper_jobs(quota, used, room):
    limits = submission.JobLimits(1000, of_user=quota, helper_enabled=True)
    answer = Answer(counted=InQueue(used, used, used), job_count=1)
    assert submission.elements_allowed(Case().state, answer, limits, "short", as_helper=False) == room


def test_a_node_is_avoided_for_a_while_after_two_arrays_lost_elements_there():
    case = Case()
    case.state.nodes.lost_elements = {"c1": {0: 5, 1: 10}, "c2": {0: 10}}
    assert case.against_nodes.nodes_to_avoid(case.queue, 20, 2) == ("c1",)
    assert case.against_nodes.nodes_to_avoid(case.queue, 20 + timing.NODE_AVOIDED, 2) == ()


def test_the_helper_job_waits_for_running_elements_and_else_for_a_timer():
    case = Case()
    assert next_start(case.state, case.answer(), 0, due=math.inf, is_held_up=False) == Start(delay=30)
    case.report(0, journal.Started(0, 0))
    answer = case.answer(JobState(ARRAY, "running", 0, running_for=600))
    assert next_start(case.state, answer, 0, due=math.inf, is_held_up=False) == Start(("7",), 0, ("7_0", 11))
    assert next_start(case.state, answer, 0, due=4, is_held_up=False) == Start(delay=4)
