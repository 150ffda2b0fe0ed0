"""Runs the real engine, helper job and element in a simulated world."""

import builtins
import os
import shutil
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from support.simulator import children
from support.simulator.filesystem import ROOT, Filesystem
from support.simulator.slurm import SimulatedSlurm
from support.simulator.workflow import Worker
from support.simulator.world import Process

from hpcwdl import boot, liveness, timing
from hpcwdl.api import view
from hpcwdl.engine import (
    background,
    context,
    control,
    helper,
    in_element,
    policies,
    publishing,
    ready,
    waiting_work,
)
from hpcwdl.engine.driver import drive
from hpcwdl.errors import HpcwdlError
from hpcwdl.model import Allocation
from hpcwdl.node import element, forked, memory, pool, reporter
from hpcwdl.scheduler.protocol import JobRef, Unreachable
from hpcwdl.site import templates
from hpcwdl.store import lease
from hpcwdl.store.files import write_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import FORMAT, RunInfo, save_environment

TOKEN = "5e1f5e1f"
# Looking less often for news that has not come makes a seed several times quicker.
_LONG_SLEEPS = {"SLEEP_GROWTH": 0.7, "SLEEP_SHORTEST": 0.2, "SLEEP_LONGEST": 8, "CATCH_UP_PAUSE": 3}


def _ignore(*_, **__):
    pass


class Simulation:
    """One run on one cluster. `endanger(process)` may arrange a fault for each process as it starts."""

    def __init__(self, world, workflow, site, *, lag, max_parallel=None, **cluster):
        self.world, self.workflow, self.site, self._max_parallel = world, workflow, site, max_parallel
        self.files = Filesystem(world, lag)
        self.slurm = SimulatedSlurm(world, self._run_script, **cluster)
        self.run = RunFolder(f"{ROOT}/run")
        self.endanger = _ignore
        self.bad_nodes = {}  # how shards fail on each: before their command, or in it
        self.executions = []  # the key and node of each

    # What users type.

    def submit(self, host, *, wait):
        run, workflow = self.run, self.workflow
        for folder in (run.path, run.state, run.ledger):
            os.mkdir(folder)
        facts = self.world.time(), host, os.getuid(), "slurm", workflow.steps > 1, {}, False, False
        info = RunInfo(
            FORMAT, "run", TOKEN, "w", "wdl", "w.wdl", run.path, *facts, self._max_parallel, None, None
        )
        save_environment(run, {})
        write_record(run.settings, self.site)
        write_record(run.info, info)
        return self.command(
            host, "submit", lambda own: control.start(own, [], _ignore, wait=wait, watch=None)
        )

    def wait(self, host):
        return self.command(host, "wait", lambda own: drive(own, policies.WaitPolicy()))

    def cancel(self, host):
        return self.command(host, "cancel", control.cancel)

    def status(self, host):
        self.command(host, "status", lambda own: view.look(own.run)).read_only = True

    def command(self, host, name, function):
        def body():
            self.endanger(self.world.current)
            try:
                function(context.Context(self.run, _ignore))
            except (HpcwdlError, OSError):
                return 1
            return 0

        return self.world.spawn(host, name, body)

    # What Slurm starts.

    def _run_script(self, started):
        world, name = self.world, started.job.spec.name
        arguments = self.run.path, TOKEN, name.rpartition("-")[2]
        world.sleep(0.1)
        if not name.startswith("helper."):
            flush = self.files.flush_after_kill
            world.current.on_exit.append(lambda status: (status or started.fate) and flush(started.process))
            return self.run_python(element.main, arguments)
        return self._run_helper_script(started, arguments)

    def run_python(self, main, arguments):
        self.endanger(self.world.current)
        try:
            return main(*arguments)
        except OSError:
            return 1

    def _run_helper_script(self, started, arguments):
        """As templates/helper.sbatch.j2 does, short of its 100 deaths.

        Python is its child, and dies of TERM.
        """
        world, script, statuses = self.world, self.world.current, []
        relieved = f"{started.job.spec.log_folder}/relieved"
        with suppress(FileNotFoundError):
            os.unlink(relieved)
        child = world.spawn(script.host, "helper", lambda: self.run_python(helper.main, arguments))
        child.element = started
        child.on_exit.append(lambda status: (statuses.append(status), world.wake(script)))
        script.on_exit.append(lambda _: world.kill(child))
        while not (statuses or script.terminated):
            world.sleep(3600)
        died = statuses and statuses[0] and not os.path.exists(relieved)
        while died:
            with suppress(Unreachable):
                if not script.terminated:
                    self.slurm.requeue(JobRef(started.job.ref.id, ""))
                break
            world.sleep(20)
        return statuses[0] if statuses else -15

    # What stands in for the operating system.

    @contextmanager
    def installed(self, *, real_sleeps=False):
        world, files = self.world, self.files
        with pytest.MonkeyPatch.context() as patch:
            for module, name, stand_in in self._stand_ins():
                patch.setattr(module, name, stand_in)
            for name, seconds in () if real_sleeps else _LONG_SLEEPS.items():
                patch.setattr(timing, name, seconds)
            for name in files.CALLS:
                patch.setattr(os, name, _either(getattr(files, name), getattr(os, name)))
            patch.setattr(builtins, "open", _either(files.open_stream, builtins.open))
            patch.setattr(shutil, "rmtree", _either(files.rmtree, shutil.rmtree))
            try:
                yield self
            finally:
                world.end()

    def _stand_ins(self):
        world, slurm = self.world, self.slurm

        def identity(_):
            started = world.current.element
            return started.job.ref.id, started.index, started.restart

        def allocation(_, placement):
            slurm.requests["scontrol show job"] += 1
            cpu, node = slurm.node_cpus or placement.cpu, world.current.host
            return Allocation(cpu, placement.memory, "scontrol", node=node, time_limit=placement.time)

        def in_background(_):
            world.spawn(world.current.host, "background", lambda: background.main(self.run.path, "stay"))

        return [
            (time, "time", world.time),
            (time, "monotonic", world.monotonic),
            (time, "sleep", world.sleep),
            (os, "uname", lambda: SimpleNamespace(nodename=world.current.host)),
            (os, "getpid", lambda: world.current.pid),
            (os, "urandom", world.random.randbytes),
            (liveness, "process_table", lambda: world.current.host),
            (liveness, "is_alive", lambda pid: pid in world.processes),
            (lease, "Heartbeat", lambda path, still_ours: _Heartbeat(world, path, still_ours)),
            (context, "connect", lambda *_, **__: slurm),
            (publishing, "front_end", lambda _: self.workflow),
            (ready.index, "add", _ignore),
            (boot, "command", lambda *words: list(words)),
            (templates, "render", lambda *_, **__: ""),
            (policies, "start_in_background", in_background),
            (helper, "print_with_time", _ignore),
            (background, "print_with_time", _ignore),
            (helper, "element_identity", identity),
            (element, "element_identity", identity),
            (element, "node_client", lambda _: slurm),
            (element, "read_allocation", allocation),
            (element, "Termination", lambda: _Termination(world.current)),
            (element, "node_name", lambda: world.current.host),
            (element, "job_name", lambda: world.current.element.job.ref.name),
            (reporter, "node_client", lambda _: slurm),
            (reporter, "EngineProcess", lambda *arguments: children.EngineProcess(self, *arguments)),
            (in_element, "is_asked_to_leave", lambda: world.current.is_asked_to_leave),
            (in_element, "print_with_time", _ignore),
            (waiting_work, "resident_memory", lambda: 50 << 20),
            (forked, "Forked", lambda answerer: children.Forked(world, answerer)),
            (forked, "with_answers", lambda *arguments: children.with_answers(world, *arguments)),
            (memory, "OomCounter", lambda: _OomCounter(world.current.element)),
            (pool, "Termination", lambda: _Termination(world.current)),
            (pool, "confine_to", _ignore),
            (pool, "load_runner", _ignore),
            (pool, "Launcher", lambda *_: SimpleNamespace(close=_ignore, interrupt=_ignore)),
            (pool, "Worker", lambda run, _, granted, __: Worker(self, granted)),
        ]


def _either(simulated, real):
    def call(target, *arguments, **options):
        return (simulated if Filesystem.owns(target) else real)(target, *arguments, **options)

    return call


class _Termination:
    """Stands in for an element's signal handlers."""

    explains = on_request = None

    def __init__(self, process):
        self._process = process

    @property
    def requested(self):
        return self._process.terminated


class _OomCounter:
    """Stands in for the count of the job's cgroup."""

    def __init__(self, started):
        self._started, self._seen = started, 0

    def new_kills(self):
        before, self._seen = self._seen, self._started.memory_kills
        return self._seen - before


class _Heartbeat:
    """Stands in for the thread that touches the lease."""

    def __init__(self, world, path, still_ours):
        self._world, self._process, self._path, self._still_ours = world, world.current, path, still_ours
        self._stopped = False
        world.after(timing.HEARTBEAT, self._beat)

    def stop(self):
        self._stopped = True

    def _beat(self):
        world, process = self._world, self._process
        if process.alive and not self._stopped:
            with world.acting_as(Process(process.host, "heartbeat", process.pid)):
                if world.now >= process.stalled_until:
                    if not self._still_ours():
                        return
                    os.utime(self._path)
            world.after(timing.HEARTBEAT, self._beat)
