"""What every part of the engine needs to know of its run and its cluster."""

import os
import sys
import time
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from hpcwdl import log
from hpcwdl.frontend import Notify
from hpcwdl.masking import secrets_in
from hpcwdl.report.safe_text import printable, without_secrets
from hpcwdl.scheduler.connect import connect
from hpcwdl.scheduler.protocol import Cluster, Partition, Scheduler, Unreachable
from hpcwdl.site.placement import Placer
from hpcwdl.site.sbatch_check import SbatchCheck
from hpcwdl.site.settings import Site
from hpcwdl.store.files import Damaged, read_record, write_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import read_environment, read_info
from hpcwdl.store.state import RunState

if TYPE_CHECKING:
    from hpcwdl.engine.fetchers import HostFetchers

JOB_MARK = ".hpcwdl-"
_UNKNOWN_NODES = 1000
_HELPERS_A_DESCRIPTION = 8  # one helper job in so many asks Slurm again; the others use its answer


class Context:
    """A run as one process finds it. Making one changes nothing."""

    def __init__(self, run: RunFolder, notify: Notify, *, is_dry_run: bool = False) -> None:
        self.run = run
        self._notify = notify
        self.is_dry_run = is_dry_run  # then nothing is pulled or submitted
        self.host_fetchers: HostFetchers | None = None  # only `submit` and `resubmit` have them
        self.info = read_info(run)
        self.on_slurm = self.info.executor == "slurm"
        self.read_settings()

    def read_settings(self) -> None:
        self.site = read_record(self.run.settings, Site)
        self.environment = read_environment(self.run)
        vars(self).pop("placer", None)

    @property
    def filesystem_delay(self) -> float:
        return self.site.limits.filesystem_delay if self.on_slurm else 0

    def notify(self, message: str) -> None:
        """Tell the user, and the log."""
        log.note(message)
        log.flush()
        self._notify(message)

    def logging(self, author: str) -> AbstractContextManager[None]:
        """Within the block, log lines go to the run's engine.log, without secrets."""
        secrets = secrets_in(self.environment)
        return log.writing(self.run.log, author, lambda text: printable(without_secrets(text, secrets)))

    @cached_property
    def scheduler(self) -> Scheduler:
        info, run = self.info, self.run
        return connect(
            info.executor,
            self.site.client,
            self.environment,
            run.local,
            read_only=run.read_only,
            cluster=self.site.defaults.clusters,
            reservation=self.site.defaults.reservation,
        )

    @cached_property
    def cluster(self) -> Cluster:
        return self.scheduler.describe()

    def recall_cluster(self) -> Cluster | None:
        """The description that some process last saved in the run's folder."""
        with log.tolerating("read the cluster's description", OSError, Damaged), suppress(FileNotFoundError):
            return read_record(self.run.cluster, Cluster)
        return None

    def keep_cluster(self) -> None:
        """Save the cluster's description for processes that cannot ask Slurm, or need not."""
        with log.tolerating("keep the cluster's description", OSError):
            if self.cluster != self.recall_cluster():
                os.makedirs(self.run.cache, exist_ok=True)
                write_record(self.run.cluster, self.cluster)

    def partition(self, name: str) -> Partition | None:
        """None if it is unknown. A read-only process uses the saved description."""
        cluster = self.recall_cluster() if self.run.read_only else self.cluster
        return next((each for each in cluster.partitions if each.name == name), None) if cluster else None

    def node_count(self, partition: str) -> int:
        found = self.partition(partition)
        return (found and found.nodes) or (_UNKNOWN_NODES if self.on_slurm else 1)

    @cached_property
    def placer(self) -> Placer:
        return Placer(self.site, self.cluster, SbatchCheck(self.site, self.scheduler))

    @property
    def read_only_reason(self) -> str | None:
        """Why this process must not change the run, as far as can be told without asking the scheduler."""
        if self.info.user != os.getuid():
            return "only the user who submitted it sees its jobs"
        if not self.on_slurm and self.info.host != os.uname().nodename:
            return f"its processes are on {self.info.host}"
        return self.info.displacement(self.run)

    def other_cluster(self, state: RunState, in_its_job: bool = False) -> str | None:
        """A message if the run's jobs belong to another Slurm than the one here. Raises Unreachable.

        Unless they do, this process may write to the engine's log from now on.
        """
        known = self.recall_cluster() if self.on_slurm else None
        own = state.cluster or known  # format 1 has only the latter
        if in_its_job and known and (state.helpers.starts + 1) % _HELPERS_A_DESCRIPTION:
            self.cluster = known
        try:
            here = self.cluster
        except Unreachable:
            log.allow()
            if known is None or not (in_its_job or self.info.host == os.uname().nodename):
                raise
            here = self.cluster = known
        if own and own.name != here.name and not in_its_job:
            return f"it belongs to the cluster {own.name}, and this is {here.name}"
        # A run that has no jobs may follow its cluster to a new controller.
        moved = own and own.controller not in ("", here.controller)
        if own and moved and state.jobs and not (state.outcome or in_its_job):
            mark = f"{JOB_MARK}{self.info.token}-"
            if not any(mark in row.job.name for row in self.scheduler.poll()):
                return f"it belongs to the cluster at {own.controller}, and this is {here.controller}"
        log.allow()
        return None

    def job_name(self, label: str, number: int) -> str:
        return f"{label[-48:].lstrip('.-')}{JOB_MARK}{self.info.token}-{number}"


def print_with_time(message: str) -> None:
    """How a process without a terminal tells the user: its standard error is a log."""
    with suppress(OSError):  # the log is on the run's disk, which may be full
        print(time.strftime("%F %T"), message, file=sys.stderr, flush=True)
