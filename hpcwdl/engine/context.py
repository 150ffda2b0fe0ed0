"""What every part of the engine needs to know of its run and its cluster."""

import os
import time
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from typing import cast

from hpcwdl.errors import HpcwdlError
from hpcwdl.frontend import FrontEnd, Notify
from hpcwdl.scheduler.connect import connect
from hpcwdl.scheduler.protocol import Cluster, Scheduler, Unreachable
from hpcwdl.site.placement import Placer
from hpcwdl.site.settings import Site
from hpcwdl.store.files import Damaged, publish_record, read_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import read_environment, read_info
from hpcwdl.store.manifest import Sleeper

JOB_MARK = ".hpcwdl-"
_CLUSTER_TRUSTED_SECONDS = 3600


def front_end(kind: str) -> FrontEnd:
    return cast(FrontEnd, import_module(f"hpcwdl.{kind}.frontend"))


class Context:
    def __init__(
        self, run: RunFolder, notify: Notify, *, rehearsal: bool = False, helper: int | None = None
    ) -> None:
        self.run = run
        self.notify = notify
        self.rehearsal = rehearsal  # a dry run: nothing is pulled or submitted
        self.helper = helper  # the number of the helper job that this process is
        self.info = read_info(run)
        self.site = read_record(run.settings, Site)
        self.environment = read_environment(run)
        self.on_slurm = self.info.executor == "slurm"

    @cached_property
    def scheduler(self) -> Scheduler:
        return connect(self.info.executor, self.site.client, self.environment, self.run.local)

    @cached_property
    def cluster(self) -> Cluster:
        """Asked for at most once an hour, however many helper jobs come and go."""
        known = None
        with suppress(OSError, Damaged):
            known = read_record(self.run.cluster, Cluster)
            if self.on_slurm and time.time() - os.path.getmtime(self.run.cluster) < _CLUSTER_TRUSTED_SECONDS:
                return known
        try:
            return self.describe_afresh()
        except Unreachable:
            if known is None:
                raise
            return known

    def describe_afresh(self) -> Cluster:
        self.cluster = cluster = self.scheduler.describe()
        os.makedirs(self.run.cache, exist_ok=True)
        publish_record(self.run.cluster, cluster)
        return cluster

    @cached_property
    def placer(self) -> Placer:
        return Placer(self.site, self.cluster)

    @property
    def job_limits(self) -> list[int]:
        limits = (self.cluster.max_submit_jobs, self.site.limits.max_submitted_jobs)
        return [limit for limit in limits if limit is not None and self.on_slurm]

    @property
    def uses_helper(self) -> bool:
        """A quota of one job leaves no room for one."""
        return self.on_slurm and self.site.helper.enabled and min(self.job_limits, default=2) > 1

    @property
    def obstacle(self) -> str | None:
        """Why this process may only look at the run."""
        if self.info.user != os.getuid():
            return "only the user who submitted it sees its jobs"
        if not self.on_slurm and self.info.host != os.uname().nodename:
            return f"its processes are on {self.info.host}"
        return self.info.displacement(self.run)

    def wake_helper(self) -> None:
        with suppress(OSError, HpcwdlError):
            sleeper = read_record(self.run.sleeper, Sleeper)
            self.scheduler.reschedule(sleeper.job, sleeper.earliest_start())

    def job_name(self, label: str, number: int) -> str:
        return f"{label[-48:].lstrip('.-')}{JOB_MARK}{self.info.token}-{number}"
