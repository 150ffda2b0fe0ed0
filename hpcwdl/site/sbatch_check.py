"""Asking `sbatch --test-only` about a placement.

It checks partitions' names and groups, nodes, unknown accounts and QOS, and runs the site's plugins. Unless
the site has it deny them, it passes a time, account or QOS that a partition does not admit, and a job that
breaks a QOS's limit. `fitting` checks those.
"""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hpcwdl import boot
from hpcwdl.scheduler.protocol import Full, Job, Placement, Refused, Scheduler, Unreachable
from hpcwdl.site.settings import Site
from hpcwdl.units import MIB

_MOST_QUESTIONS = 200  # in one process, since each makes the controller plan a job
_NO_SUCH_NODE = "node configuration is not available"  # also while the nodes are down or drained
_NOT_YET_RESERVED = "Invalid time specified"


class SbatchAnswer(NamedTuple):
    """sbatch's answer. With neither a refusal nor a partition, it could not tell for now."""

    refusal: str | None = None
    partition: str | None = None  # where it would run; "" if that is not said

    @property
    def is_accepted(self) -> bool:
        """Whether sbatch said that it would accept the job."""
        return self.partition is not None


class SbatchCheck:
    """Asks sbatch about each placement at most once."""

    def __init__(self, site: Site, scheduler: Scheduler) -> None:
        self._templates, self._scheduler = site.templates, scheduler
        self._answers: dict[tuple[Placement, bool], SbatchAnswer] = {}

    def ask(self, placement: Placement, *, helper: bool = False) -> SbatchAnswer:
        """sbatch's answer. If even the smallest job finds no node, they are down, which is no refusal."""
        answer = self._cached_answer(placement, helper)
        if _NO_SUCH_NODE in (answer.refusal or ""):
            smallest = replace(
                placement, cpu=1, memory=MIB, gpus=0, gpu_type=None, tmp=0, constraint=None, options=()
            )
            if _NO_SUCH_NODE in (self._cached_answer(smallest, helper).refusal or ""):
                return SbatchAnswer()
        return answer

    def _cached_answer(self, placement: Placement, helper: bool) -> SbatchAnswer:
        key = placement, helper
        if key not in self._answers and len(self._answers) < _MOST_QUESTIONS:
            try:
                self._answers[key] = SbatchAnswer(partition=self._test(placement, helper))
            except Refused as error:
                too_early = placement.reservation and _NOT_YET_RESERVED in str(error)
                self._answers[key] = SbatchAnswer(None if too_early else str(error))
            except (Full, Unreachable):
                self._answers[key] = SbatchAnswer()
        return self._answers.get(key, SbatchAnswer())

    def _test(self, placement: Placement, helper: bool) -> str:
        from hpcwdl.site.templates import render

        with tempfile.TemporaryDirectory(prefix="hpcwdl-test-") as folder:
            job = Job("hpcwdl-test", f"{folder}/job.sbatch", folder, placement, requeue=helper)
            directives = self._scheduler.directives(job)
            script = "".join(["#!/bin/sh\n", *(f"#SBATCH {option}\n" for option in directives), "true\n"])
            if self._templates:  # they may add an option that the site insists on
                name = "helper.sbatch.j2" if helper else "array.sbatch.j2"
                values = {"directives": directives, "command": ["true"], "job": job, "placement": placement}
                script = render(name, self._templates, installation=boot.installation(), **values)
            Path(job.script).write_bytes(os.fsencode(script))
            return self._scheduler.test(job)
