"""A Slurm controller and its nodes on the virtual clock, as a `Scheduler`."""

import itertools
import math
from collections import Counter

from support.simulator.world import Process

from hpcwdl.errors import ErrorType
from hpcwdl.scheduler.protocol import (
    Cluster,
    Full,
    JobRef,
    JobState,
    NodeShape,
    Partition,
    Refused,
    Unreachable,
)
from hpcwdl.scheduler.states import state_ending
from hpcwdl.units import GIB

MIN_JOB_AGE = 300
KILL_WAIT = 30
REQUEUE_HOLD = 120
NODE_TIMEOUT = 300
_LOGGED = {"CANCELLED": "", "TIMEOUT": " DUE TO TIME LIMIT", "PREEMPTED": " DUE TO PREEMPTION"}


class Element:
    """One start of one index of a job."""

    def __init__(self, job, index, restart, node, began):
        self.job, self.index, self.restart, self.node, self.began = job, index, restart, node, began
        self.process = None
        self.fate = None  # the state that it is being stopped for
        self.memory_kills = 0
        self.ending = None
        self.ended = math.inf
        self.forgotten = math.inf


class Submitted:
    """A job in the controller's table."""

    def __init__(self, job, ref, eligible):
        self.spec, self.ref = job, ref
        self.is_held = False
        self.listed = 0  # when squeue first shows it
        self.pending = range(job.elements or 1)
        self.after_any, self.timer = job.start.after_any, job.start.or_running_for
        self.eligible = eligible
        self.elements = {}  # the last start of each index
        self.running = 0
        self.restarts = 0
        self.rest_cancelled = None  # when

    @property
    def live(self):
        return len(self.pending) + self.running


class SimulatedSlurm:
    """`launch(element)` is the job's script: it runs on the node, and returns the exit status."""

    def __init__(self, world, launch, *, nodes=2, slots=2, array_size=1001, quota=None, **traits):
        self._world, self._launch = world, launch
        self.free = {f"node{number}": slots for number in range(nodes)}
        self._array_size, self.quota = array_size, quota
        self._accounting = traits.get("accounting", False)
        self._tells_quota = traits.get("tells_quota", True)
        self._queue_wait = traits.get("queue_wait", 0)
        self.node_cpus = traits.get("node_cpus")  # where each job gets a whole node
        self._forbids_updates = traits.get("forbids_updates", False)
        self._rename = traits.get("rename", str)
        self.listing_lag = 0  # where squeue answers from a cache
        self.has_lost_a_node = False
        self.least_wait = 0  # in the queue, of every job
        self.on_hold = lambda: None
        self.failing_prologs = 0  # so many of the next starts fail
        self.lost_replies = 0  # the share of submissions whose answer does not arrive
        self.jobs = {}
        self.started = {}  # every element ever, by its journal's name and its job's
        self._history = {}
        self._ids = itertools.count(100)
        self._booted, self._next_pass = 1, math.inf
        self.down_until = 0
        self._failed_nodes = set()
        self.other_jobs = 0  # of the same user
        self.requests = Counter()

    # The scheduler's interface.

    def describe(self):
        self._request("describe")
        shapes = (NodeShape(self.node_cpus or 64, 64 * GIB),)
        partition = Partition("short", shapes, True, exclusive=bool(self.node_cpus), nodes=len(self.free))
        quota = self.quota if self._tells_quota else None
        return Cluster(
            "simulated", (partition,), self._array_size, None, quota, self._booted, "controller:6817"
        )

    def directives(self, job):
        return []

    def command(self, job):
        return ["sbatch", job.script]

    def submit(self, job):
        self._request("sbatch", changes=True)
        if job.placement.gpus or (job.elements or 1) > self._array_size:
            raise Refused("Requested node configuration is not available")
        if self.quota and self.in_queue + (job.elements or 1) > self.quota:
            raise Full("QOSMaxSubmitJobPerUserLimit")
        job_id = str(next(self._ids))
        ref = JobRef(job_id, self._rename(job.name))
        self.jobs[job_id] = self._history[ref] = Submitted(job, ref, 0)
        self.jobs[job_id].listed = self._world.now + self.listing_lag
        self._delay(self.jobs[job_id], job.start.delay)
        self._world.step()
        if self._world.random.random() < self.lost_replies:
            self._world.sleep(10)
            raise Unreachable("sbatch failed: Socket timed out on send/recv operation")
        return job_id

    def test(self, job):
        return job.placement.partition

    def poll(self):
        self._request("squeue")
        others = [JobState(JobRef("1", "other"), "pending", None, self.other_jobs)] * bool(self.other_jobs)
        listed = (job for job in self.jobs.values() if self._world.now >= job.listed)
        return others + [row for job in listed for row in self._rows(job, self._world.now)]

    def recall(self, jobs, since):
        self._world.check_alive()
        known = [self._history[ref] for ref in jobs if ref in self._history and self._accounting]
        return [row for job in known for row in self._rows(job, -math.inf) if row.phase == "ended"]

    def cancel(self, job, *, pending_only=False):
        self._request("scancel", changes=True)
        if found := self._named(job) if job.name else self.jobs.get(job.id):
            if found.pending:
                found.pending, found.rest_cancelled = range(0), self._world.now
                self._retire(found)
            for element in found.elements.values() if not pending_only else ():
                self.stop(element, "CANCELLED")

    def reschedule(self, job, start):
        self._request("scontrol update", changes=True)
        if not ((found := self._to_change(job)) and found.pending):
            return False
        if self._forbids_updates:
            raise Unreachable("scontrol failed: Jobs cannot be changed")
        found.after_any, found.timer = start.after_any, start.or_running_for
        self._delay(found, start.delay)
        return True

    def requeue(self, job):
        self._request("scontrol requeue", changes=True)
        if not ((found := self._to_change(job)) and found.running and not found.elements[0].fate):
            return False
        if job.name and self._world.now < found.elements[0].began + self.listing_lag:
            return False  # squeue still calls it pending
        self.stop(found.elements[0], "REQUEUED")
        return True

    def jobs_within(self, folder):
        self._request("squeue")
        return [job.ref for job in self.jobs.values() if f"{job.spec.log_folder}/".startswith(f"{folder}/")]

    def is_node_out(self, node):
        self._request("sinfo")
        return node in self._failed_nodes

    def has_any(self, job):
        self._request("squeue")
        return bool((found := self._named(job)) and found.live and found.listed <= self._world.now)

    def has_news(self):
        return False

    # What befalls it.

    @property
    def in_queue(self):
        return self.other_jobs + sum(job.live for job in self.jobs.values())

    def running(self):
        return [each for job in self.jobs.values() for each in job.elements.values() if not each.ending]

    def stop(self, element, fate):
        if element.fate or element.ending or not element.process.alive:
            return
        element.fate = fate
        reason = _LOGGED.get(fate, " DUE TO JOB REQUEUE")
        self.log(element, f"error: *** JOB {element.job.ref.id} ON {element.node} CANCELLED AT 0{reason} ***")
        self._world.terminate(element.process)
        self._world.after(KILL_WAIT, self._world.kill, element.process)

    def fail_node(self, node, seconds):
        self._take_out(node, seconds)
        for element in (each for each in self.running() if each.node == node and each.process.alive):
            element.fate = element.fate or "NODE_FAIL"
            self._world.kill(element.process)

    def restart(self, seconds, *, lose_state=False):
        self.down_until, self._booted = max(self.down_until, self._world.now + seconds), self._booted + 1
        if lose_state:
            for element in (element for job in self.jobs.values() for element in job.elements.values()):
                element.forgotten = min(element.forgotten, self._world.now)
                self._world.kill(element.process)
            for job in self.jobs.values():
                del self._history[job.ref]
            self.jobs, self._ids = {}, itertools.count(100)

    def log(self, element, line):
        path = f"{element.job.spec.log_folder}/{element.index}.log"
        with self._world.acting_as(Process(element.node, "slurmd", 0)), open(path, "ab") as log:
            log.write(f"{line}\n".encode() * bool(line))

    def can_tell(self, element, moment):
        """Whether any question at that time would have shown how it ended."""
        job = element.job
        is_recalled = self._accounting and job.ref in self._history and job.ref.name == job.spec.name
        return moment < element.forgotten or is_recalled

    # Inside.

    def _request(self, name, changes=False):
        world = self._world
        assert not (changes and world.current.read_only), f"a look at the run called {name}"
        world.step()
        self.requests[name] += 1
        if world.current.thread:
            world.sleep(10 if world.now < self.down_until else 0.02)
        if world.now < self.down_until:
            raise Unreachable(f"{name} failed: Unable to contact slurm controller")

    def _named(self, ref):
        return job if (job := self.jobs.get(ref.id)) and job.ref == ref else None

    def _to_change(self, ref):
        """As the real client does, it has squeue confirm a name."""
        if not ref.name:
            return self.jobs.get(ref.id)
        return job if (job := self._named(ref)) and job.listed <= self._world.now else None

    def _rows(self, job, now):
        for index, element in job.elements.items():
            if not element.ending:
                seconds = int(self._world.now - element.began)
                yield JobState(
                    job.ref,
                    "running",
                    index,
                    1,
                    element.node,
                    running_for=seconds,
                    is_ending=bool(element.fate),
                )
            elif now < element.forgotten and index not in job.pending:
                yield JobState(job.ref, "ended", index, 1, element.node, ending=element.ending)
        if job.pending:
            index = None if job.spec.elements else 0
            lacks_nodes = self._failed_nodes.union(job.spec.avoid_nodes) >= self.free.keys()
            facts = "other jobs come first", job.is_held, job.is_held, lacks_nodes
            yield JobState(job.ref, "pending", index, len(job.pending), "", *facts)
        elif job.rest_cancelled is not None and now < job.rest_cancelled + MIN_JOB_AGE:
            yield JobState(job.ref, "ended", None, 0, ending=state_ending("CANCELLED", 0, 0))

    def _delay(self, job, seconds):
        job.eligible = (
            self._world.now + seconds + self.least_wait + self._queue_wait * self._world.random.random()
        )
        self._pass_soon()

    def _take_out(self, node, seconds):
        self._failed_nodes.add(node)
        self.has_lost_a_node = True
        self._world.after(seconds, self._mend, node)

    def _mend(self, node):
        self._failed_nodes.discard(node)
        self._pass_soon()

    def _pass_soon(self, seconds=0):
        moment = max(self._world.now + seconds, self.down_until) + 0.2 + 2.5 * self._world.random.random()
        if moment < self._next_pass:
            self._next_pass = moment
            self._world.after(moment - self._world.now, self._pass, moment)

    def _pass(self, moment):
        if moment != self._next_pass:
            return
        self._next_pass, now = math.inf, self._world.now
        for job in [job for job in self.jobs.values() if job.pending and not job.is_held]:
            if (due := max(job.eligible, self._dependency_met(job), self.down_until)) > now:
                self._pass_soon(due - now)
                continue
            avoided = set(job.spec.avoid_nodes) if len(job.spec.avoid_nodes) < len(self.free) else set()
            nodes = [
                name for name, free in self.free.items() if free and name not in avoided | self._failed_nodes
            ]
            self._world.random.shuffle(nodes)
            for node in nodes:
                while self.free[node] and job.pending and job.running < (job.spec.max_parallel or math.inf):
                    if node in self._failed_nodes or job.is_held:
                        break
                    (self._fail_prolog if self.failing_prologs else self._start)(job, node)

    def _fail_prolog(self, job, node):
        """Slurm drains the node, and holds a job that it may requeue. Any other reads CANCELLED."""
        world, self.failing_prologs = self._world, self.failing_prologs - 1
        self._take_out(node, 3600)
        if job.spec.requeue:
            job.is_held = True
            self.on_hold()
            return
        element = self._new_element(job, node)
        element.fate, element.process = "PROLOG", Process(node, "prolog", 0)
        element.process.alive = False
        element.ending, element.ended = state_ending("CANCELLED", 0, 0), world.now
        element.forgotten = world.now + MIN_JOB_AGE
        self.log(element, "Error running slurm prolog: 1")
        self._retire(job)

    def _new_element(self, job, node):
        index, job.pending = job.pending[0], job.pending[1:]
        element = job.elements[index] = Element(job, index, job.restarts, node, self._world.now)
        self.started[f"{index}.{job.ref.id}.{job.restarts}", job.spec.name] = element
        return element

    def _dependency_met(self, job):
        if not job.after_any or any(
            each not in self.jobs or not self.jobs[each].live for each in job.after_any
        ):
            return 0
        if not job.timer:
            return math.inf
        job_id, _, index = job.timer[0].partition("_")
        element = self.jobs[job_id].elements.get(int(index)) if job_id in self.jobs else None
        return element.began + 60 * job.timer[1] if element else 0

    def _start(self, job, node):
        world, element = self._world, self._new_element(job, node)
        self.free[node] -= 1
        job.running += 1
        self.log(element, "")
        element.process = world.spawn(node, job.spec.name, lambda: self._launch(element))
        element.process.element = element
        element.process.on_exit.append(
            lambda status: world.after(
                NODE_TIMEOUT * (element.fate == "NODE_FAIL"), self._end, element, status
            )
        )
        if limit := job.spec.placement.time:
            world.after(limit + 30 * world.random.random(), self._time_out, element)

    def _time_out(self, element):
        """The controller checks time limits every 30 seconds, and only while it is up."""
        if (wait := self.down_until + 30 - self._world.now) > 0 and not element.ending:
            self._world.after(wait, self._time_out, element)
        else:
            self.stop(element, "TIMEOUT")

    def _end(self, element, status):
        job, now = element.job, self._world.now
        if now < self.down_until:
            return self._world.after(self.down_until - now + 1, self._end, element, status)
        state = element.fate or (
            "OUT_OF_MEMORY" if element.memory_kills else "FAILED" if status else "COMPLETED"
        )
        element.ending = state_ending(state.replace("REQUEUED", "PREEMPTED"), max(status, 0), max(-status, 0))
        element.ended, element.forgotten = now, min(element.forgotten, now + MIN_JOB_AGE)
        self.free[element.node] += 1
        job.running -= 1
        if job.spec.requeue and element.ending.cause in (ErrorType.PREEMPTED, ErrorType.NODE_FAILURE):
            job.pending, job.restarts, job.after_any = range(1), job.restarts + 1, ()
            self._delay(job, REQUEUE_HOLD)
        return self._retire(job)

    def _retire(self, job):
        self._pass_soon()
        if not job.live:
            self._world.after(
                MIN_JOB_AGE, lambda: self.jobs.get(job.ref.id) is job and self.jobs.pop(job.ref.id)
            )
