"""A workflow whose commands only take virtual time: chains of steps, and one step that gathers them."""

from dataclasses import dataclass

import msgspec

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

    def __init__(self, width, steps, command, *, time, max_retries=0):
        self.width, self.steps, self._max_retries = width, steps, max_retries
        self._time = time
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
        call, request = key.partition("[")[0], Request(1, GIB * (1 + step // 2), self._time)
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

    def __init__(self, world, slurm, workflow, allocation):
        self._world, self._slurm, self._workflow, self._allocation = world, slurm, workflow, allocation

    def has_grown(self):
        return False

    def carry_out(self, position, ticket, folder):
        world, key = self._world, ticket.shard.key
        command, element = self._workflow.commands[key], world.current.element
        end = world.now + command.seconds
        while world.now < end and not world.current.terminated:
            world.sleep(end - world.now)
        finished = journal.Finished(world.time(), position, duration=command.seconds, return_code=1)
        if world.current.terminated or ticket.tries.own < command.failures:
            finished.failure = Failure(ErrorType.COMMAND_FAILED, "exited with code 1")
        elif command.memory > self._allocation.memory:
            finished.failure, finished.killed = (
                Failure(ErrorType.COMMAND_FAILED, "was killed by signal 9"),
                True,
            )
            element.fate = "OUT_OF_MEMORY"
            self._slurm.log(element, "slurmstepd: error: Detected 1 oom-kill event(s)")
        else:
            finished.outputs = {"key": key, "folder": ticket.folder, "from": ticket.shard.inputs["from"]}
        return finished
