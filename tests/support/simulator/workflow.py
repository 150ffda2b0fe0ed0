"""A workflow whose commands only take virtual time: chains of steps, and one step that gathers them."""

import math
from dataclasses import dataclass

import msgspec

from hpcwdl import timing
from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure, Request, Shard
from hpcwdl.store import journal
from hpcwdl.units import GIB


@dataclass
class Command:
    """What a shard does when it is run."""

    seconds: float
    failures: int = 0  # its first attempts exit with 1
    memory: int = 0


class Workflow:
    """Stands in for a front end."""

    def __init__(self, width, steps, command, *, time, max_retries=0, cpus=(1,)):
        self.width, self.steps, self._max_retries = width, steps, max_retries
        self._time, self._cpus = time, cpus
        self.commands = {self.key(step, index): command() for step in range(steps) for index in range(width)}
        if steps > 1:
            self.commands["gather"] = command()

    @staticmethod
    def key(step, index):
        return f"step{step}[{index}]"

    def needs(self, key):
        if key == "gather":
            return [self.key(self.steps - 1, index) for index in range(self.width)]
        step, index = _place(key)
        return [self.key(step - 1, index)] * bool(step)

    def shard(self, key, results):
        step, index = _place(key) if key != "gather" else (0, None)
        call, cpu = key.partition("[")[0], self._cpus[step % len(self._cpus)]
        request = Request(cpu, GIB * cpu * (1 + step // 2), self._time)
        inputs = {"from": [results[each] for each in self.needs(key)]}
        indexes = () if index is None else (index,)
        return Shard(key, call, call, "wdl", call, indexes, inputs, request, max_retries=self._max_retries)

    def open_plan(self, run, site, saved, seen):
        return Plan(self, saved)


def _place(key):
    return tuple(map(int, key.removeprefix("step").removesuffix("]").split("[")))


class Plan:
    """Unfolds the workflow, and refuses to be told of a result twice."""

    def __init__(self, workflow, saved):
        self._workflow = workflow
        first = [workflow.key(0, index) for index in range(workflow.width)] if not saved else []
        self._ready, self._results = msgspec.msgpack.decode(saved) if saved else (first, {})

    def take(self, limit):
        taken, self._ready = self._ready[:limit], self._ready[limit:]
        return [self._workflow.shard(key, self._results) for key in taken]

    def succeeded(self, key, outputs, execution=""):
        assert key not in self._results, f"{key} was counted twice"
        assert outputs["key"] == key, f"{key} was given the result of {outputs['key']}"
        workflow, self._results[key] = self._workflow, outputs["folder"]
        if key != "gather" and workflow.steps > 1:
            step, index = _place(key)
            follower = workflow.key(step + 1, index) if step + 1 < workflow.steps else "gather"
            if all(each in self._results for each in workflow.needs(follower)):
                self._ready.append(follower)

    def outputs(self):
        return self._results

    def save(self):
        return msgspec.msgpack.encode((self._ready, self._results))

    def faults(self):
        return []

    output_paths = faults

    def custom_errors(self, shard):
        return []

    def blocked(self):
        return None

    def stopped(self, read_error):
        pass


class Worker:
    """Stands in for the part of an element that runs commands."""

    def __init__(self, simulation, allocation):
        self._simulation, self._allocation = simulation, allocation

    def has_grown(self):
        return False

    def carry_out(self, position, spec, folder, limit=None, meanwhile=None):
        simulation, key = self._simulation, spec.shard.key
        world, command = simulation.world, simulation.workflow.commands[key]
        simulation.executions.append((key, world.current.host))
        if fault := simulation.bad_nodes.get(world.current.host):
            world.sleep(0.2)
            duration = -1 if fault is ErrorType.CONTAINER else 0.2
            return journal.Finished(
                world.time(), position, Failure(fault, "on a bad node"), duration=duration
            )
        seconds = min(command.seconds, (limit or math.inf) + timing.LIMIT_GRACE)
        began = world.now
        for moment in (min(seconds, 0.2), min(seconds, timing.UPDATE_PAUSE_LONGEST + 0.2), seconds):
            while world.now < began + moment and not world.current.terminated:
                world.sleep(began + moment - world.now)
            if meanwhile and moment < seconds:
                meanwhile()
        finished = journal.Finished(world.time(), position, duration=seconds, return_code=1)
        if world.current.terminated or (seconds == command.seconds and spec.tries.own < command.failures):
            finished.failure = Failure(ErrorType.COMMAND_FAILED, "exited with code 1")
        elif seconds < command.seconds:
            finished.failure = Failure(ErrorType.TIMEOUT, "")
        elif command.memory > self._allocation.memory:
            finished.failure = Failure(ErrorType.COMMAND_FAILED, "was killed by signal 9")
            finished.killed, finished.peak_memory = True, command.memory
            world.current.element.memory_kills += 1
            simulation.slurm.log(world.current.element, "slurmstepd: error: Detected 1 oom-kill event(s)")
        else:
            finished.outputs = {"key": key, "folder": spec.folder, "from": spec.shard.inputs["from"]}
        return finished
