"""The local executor: a scheduler inside the engine's process.

Its running elements survive that process; its pending ones do not.
"""

import atexit
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from hpcwdl.errors import ErrorType
from hpcwdl.scheduler.environment import scrub
from hpcwdl.scheduler.local_job import (
    CANCELLED,
    ElementEnded,
    ElementStarted,
    LocalJob,
    LocalJobHeader,
    job_ids,
)
from hpcwdl.scheduler.machine import ProcessId, Share, stop, whole_machine
from hpcwdl.scheduler.protocol import (
    Cluster,
    Ending,
    Job,
    JobRef,
    JobState,
    NodeShape,
    Partition,
    Placement,
    Refused,
    Start,
)
from hpcwdl.scheduler.states import state_ending
from hpcwdl.units import MIB

MAX_ARRAY_SIZE = 100_000
_REMEMBERED = 300  # seconds for which a finished job is still reported


class _Queued(Struct):
    """A local job in the queue, with the earliest time at which it may start."""

    job: Job
    record: LocalJob
    not_before: float


class LocalScheduler:
    """A `Scheduler` that runs elements as processes of this machine, as its resources allow."""

    def __init__(
        self,
        env: Mapping[str, str],
        state_folder: str,
        machine: Share | None = None,
        *,
        read_only: bool = False,
    ) -> None:
        self._read_only = read_only
        self._env = scrub(env)
        self._folder = state_folder
        self._machine = machine or whole_machine(env)
        self._process = ProcessId.of(os.getpid())
        self._lock = threading.RLock()
        self._queue: list[_Queued] = []
        self._own: dict[str, LocalJob] = {}
        self._others: list[LocalJob] = []  # as of the last poll
        self._forgotten: set[str] = set()
        self._news = False
        self._read_others()
        atexit.register(self._abandon_queue)

    def describe(self) -> Cluster:
        machine = self._machine
        gpus = (("", len(machine.gpu_ids)),) if machine.gpu_ids else ()
        shape = NodeShape(machine.cpu, machine.memory // MIB * MIB, gpus)
        partition = Partition("local", (shape,), default=True, nodes=1)
        return Cluster("local", (partition,), MAX_ARRAY_SIZE)

    def directives(self, job: Job) -> list[str]:
        return []

    def command(self, job: Job) -> list[str]:
        return ["bash", os.path.abspath(job.script)]

    def submit(self, job: Job) -> str:
        if job.placement.gpus > len(self._machine.gpu_ids):
            have = len(self._machine.gpu_ids)
            raise Refused(f"this machine has {have} of the {job.placement.gpus} GPUs asked for")
        if job.start.after_any:
            raise Refused("the local executor has no dependencies between jobs")
        header = LocalJobHeader(job.name, job.elements or 1, job.log_folder, self._process)
        with self._lock:
            record = LocalJob.create(self._folder, header)
            self._own[record.job.id] = record
            self._queue.append(_Queued(job, record, time.monotonic() + job.start.delay))
            _after(job.start.delay, self._dispatch)
        return record.job.id

    def test(self, job: Job) -> str:
        return job.placement.partition

    def poll(self) -> list[JobState]:
        with self._lock:
            self._news = False
            self._read_others()
            self._dispatch()
            states = [state for each in [*self._others, *self._own.values()] for state in self._report(each)]
        for record in self._others:
            if not (record.driven or self._read_only):
                _stop_overdue(record)
        return states

    def recall(self, jobs: Sequence[JobRef], since: float) -> list[JobState]:
        records = filter(None, map(self._find, jobs))
        return [state for record in records for state in record.states() if state.ending]

    def cancel(self, job: JobRef, *, pending_only: bool = False) -> None:
        with self._lock:
            if record := self._find(job):
                record.cancel(pending_only)
            # Read again after marking: an element that starts later still is stopped by its driver.
            record = None if pending_only else self._find(job)
            running = [each for each in record.running.values() if each.process.find()] if record else []
        if record:
            _stop_elements(record, running)

    def reschedule(self, job: JobRef, start: Start) -> bool:
        return False

    def requeue(self, job: JobRef) -> bool:
        return False

    def jobs_within(self, folder: str) -> list[JobRef]:
        return []

    def is_node_out(self, node: str) -> bool:
        return False

    def has_news(self) -> bool:
        watched = (element for record in self._others for element in record.running.values())
        return self._news or not all(element.process.find() for element in watched)

    def _abandon_queue(self) -> None:
        """Start nothing more at exit, so that no thread ends between starting an element and recording it."""
        with self._lock:
            self._queue = []

    def _find(self, job: JobRef) -> LocalJob | None:
        record = LocalJob.load(os.path.join(self._folder, job.id))
        return record if record and record.job == job else None

    def _read_others(self) -> None:
        ids = [
            each for each in job_ids(self._folder) if each not in self._own and each not in self._forgotten
        ]
        self._others = list(filter(None, (LocalJob.load(os.path.join(self._folder, each)) for each in ids)))

    def _report(self, record: LocalJob) -> list[JobState]:
        states = list(record.states())
        if time.time() - record.changed > _REMEMBERED and all(state.ending for state in states):
            self._forgotten.add(record.job.id)
            self._own.pop(record.job.id, None)
        return states

    def _dispatch(self) -> None:
        """Start elements in the order of submission, until one does not fit."""
        with self._lock:
            self._queue = [queued for queued in self._queue if queued.record.has_pending()]
            for queued in self._queue:
                job, record = queued.job, queued.record
                while time.monotonic() >= queued.not_before and record.has_pending():
                    if len(record.running) >= (job.max_parallel or math.inf):
                        break
                    if not (share := self._free_share(job.placement)):
                        return
                    self._start(job, record, share)

    def _free_share(self, placement: Placement) -> Share | None:
        machine, records = self._machine, [*self._own.values(), *self._others]
        taken = [element.share for record in records for element in record.running.values()]
        cpu, memory = min(placement.cpu, machine.cpu), min(placement.memory, machine.memory)
        gpu_ids = [each for each in machine.gpu_ids if not any(each in share.gpu_ids for share in taken)]
        fits = (
            cpu + sum(share.cpu for share in taken) <= machine.cpu
            and memory + sum(share.memory for share in taken) <= machine.memory
            and placement.gpus <= len(gpu_ids)
        )
        return Share(cpu, memory, tuple(gpu_ids[: placement.gpus])) if fits else None

    def _start(self, job: Job, record: LocalJob, share: Share) -> None:
        index = record.next_index
        end_time = math.ceil(time.time()) + job.placement.time if job.placement.time else None
        try:
            with open(record.log(index), "ab") as log:
                process = subprocess.Popen(
                    self.command(job),
                    env=self._element_env(record.job.id, index, share, end_time),
                    cwd=job.log_folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            record.add(ElementEnded(index, Ending(ErrorType.LOST, f"could not start: {error}")))
            self._news = True
            return
        element = ElementStarted(index, ProcessId.of(process.pid), share, end_time)
        record.add(element)
        _after(0, lambda: self._follow(record, element, process))

    def _element_env(self, job_id: str, index: int, share: Share, end_time: int | None) -> dict[str, str]:
        gpus = ",".join(share.gpu_ids)
        facts = {"JOB": job_id, "INDEX": index, "CPU": share.cpu, "MEMORY": share.memory, "GPUS": gpus}
        facts["END_TIME"] = end_time or 0
        env = self._env | {f"HPCWDL_LOCAL_{name}": str(value) for name, value in facts.items()}
        return env | {"CUDA_VISIBLE_DEVICES": gpus} if self._machine.gpu_ids else env

    def _follow(self, record: LocalJob, element: ElementStarted, process: "subprocess.Popen[bytes]") -> None:
        if record.is_cancelled():
            _stop_elements(record, [element])
        overdue = threading.Event()

        def time_out() -> None:
            overdue.set()
            _stop_elements(record, [element], "DUE TO TIME LIMIT")

        timer = _after(element.end_time - time.time(), time_out) if element.end_time else None
        status = process.wait()
        if timer:
            timer.cancel()
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)  # whatever it left in the background
        state = "TIMEOUT" if overdue.is_set() else "FAILED" if status else "COMPLETED"
        ending = CANCELLED if record.is_cancelled() else state_ending(state, status, max(0, -status))
        with self._lock:
            record.add(ElementEnded(element.index, ending))
            self._news = True
            self._dispatch()


def _stop_elements(record: LocalJob, elements: Sequence[ElementStarted], cause: str = "") -> None:
    for element in elements:
        record.note_stop(element.index, cause)
    stop(element.process for element in elements)


def _stop_overdue(record: LocalJob) -> None:
    """Enforce the time limits of a job whose driver has died."""
    now = time.time()
    if overdue := [each for each in record.running.values() if each.end_time and each.end_time < now]:
        _stop_elements(record, overdue, "DUE TO TIME LIMIT")


def _after(seconds: float, action: Callable[[], None]) -> threading.Timer:
    """Call the action after a delay, on a thread that never holds up the process's exit."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), action)
    timer.daemon = True
    timer.start()
    return timer
