"""The simulated Slurm with real scripts for jobs, so that it can take the schedulers' contract tests."""

import os
import signal
import subprocess
from contextlib import suppress

from support.simulator.slurm import SimulatedSlurm
from support.simulator.world import World


class SlurmWithRealScripts:
    """Each call lets a simulated second pass."""

    def __init__(self):
        self.world = World(0)
        self._slurm = SimulatedSlurm(self.world, self._run_script)

    def __getattr__(self, name):
        end = self.world.now + 1
        self.world.after(1, lambda: None)
        self.world.run(end)
        return getattr(self._slurm, name)

    def _run_script(self, element):
        job = element.job.spec
        with open(f"{job.log_folder}/{element.index}.log", "ab") as log:
            env = os.environ | {"SLURM_ARRAY_TASK_ID": str(element.index)}
            script = subprocess.Popen(
                ["bash", job.script], env=env, stdout=log, stderr=log, start_new_session=True
            )
        try:
            while script.poll() is None and not self.world.current.terminated:
                self.world.sleep(0.5)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)
        return script.wait()
