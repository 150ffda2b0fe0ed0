"""Slurm with its partitions, nodes and jobs read through pyslurm. All else goes through the commands."""

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence

from hpcwdl.errors import BadInput
from hpcwdl.model import Json
from hpcwdl.scheduler import pyslurm_query
from hpcwdl.scheduler.protocol import JobRef, JobState, Unreachable
from hpcwdl.scheduler.records import Record
from hpcwdl.scheduler.slurm import Slurm
from hpcwdl.scheduler.states import job_state

_WAY_OUT = 'or set client = "commands" in the site file'


class PySlurm(Slurm):
    """A `Scheduler` that queries Slurm through pyslurm, and does all else through its commands."""

    def __init__(self, env: Mapping[str, str], reservation: str | None = None) -> None:
        super().__init__(env, reservation=reservation)
        major, minor = _release(self.ask("sbatch", "--version"))
        advice = f"install its release {major}.{minor} (the extra hpcwdl[pyslurm]), {_WAY_OUT}"
        if not (version := self._query("version")):
            raise BadInput(f"pyslurm is not installed; {advice}")
        if _release(version) != (major, minor):
            raise BadInput(f"pyslurm {version} does not match Slurm {major}.{minor:02}; {advice}")
        try:
            self._query("import")
        except Unreachable as error:
            raise BadInput(f"pyslurm does not load ({error}); build it again here, {_WAY_OUT}") from error

    def poll(self) -> list[JobState]:
        return list(self._states("jobs"))

    def _partitions(self) -> list[Record]:
        return list(self._query("partitions"))

    def _nodes(self) -> list[Record]:
        return list(self._query("nodes"))

    def _history(self, ids: Sequence[str], since: float) -> Iterator[JobState]:
        if "slurmdbd" not in self._config().get("AccountingStorageType", ""):
            raise Unreachable("accounting is disabled")
        return self._states("history", str(max(1, int(since))), *ids)

    def _states(self, *question: str) -> Iterator[JobState]:
        return (job_state(JobRef(row.pop("id"), row.pop("name")), **row) for row in self._query(*question))

    def _query(self, *question: str) -> Json:
        return json.loads(self.ask(sys.executable, pyslurm_query.__file__, *question))


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
