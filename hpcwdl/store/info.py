"""What is fixed when a run is submitted: run.json and the user's environment."""

import json
import os
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

import hpcwdl
from hpcwdl.errors import BadInput
from hpcwdl.links import keep_name
from hpcwdl.store import outages
from hpcwdl.store.files import Damaged, read_bytes, read_record, write_atomically
from hpcwdl.store.folder import RunFolder

FORMAT = 2
ALL_RUNS = "all"
_NOBODY = 65534  # what NFS shows for an owner whom it cannot map
# Of published files: by label, or as Cromwell has them with and without use_relative_output_paths.
Layout = Literal["labels", "relative", "calls"]


class RunInfo(Struct):
    """The content of run.json."""

    format: int
    id: str
    token: str  # in the name of each of its jobs
    name: str
    kind: Literal["wdl", "tes", "tibanna"]
    source: str
    folder: str  # its records hold absolute paths
    created: float
    host: str
    user: int
    executor: Literal["slurm", "local"]
    chained: bool
    totals: dict[str, int]
    containers: bool
    fail_fast: bool
    max_parallel: int | None
    reuse: list[str] | str | None  # the folders of earlier runs, and maybe ALL_RUNS; format 1 has one folder
    site_file: str | None
    publish: str | None = None  # the folder of --publish
    overwrite: bool = False  # replace the files there that differ
    through_home: bool = False  # `folder` keeps the home's link, as the nodes may know no other name
    publish_layout: Layout = "labels"
    no_new_calls: bool = False  # Cromwell's failure mode: after a failure, only what is running goes on

    @property
    def reused_runs(self) -> list[str]:
        return [self.reuse] if isinstance(self.reuse, str) else self.reuse or []

    def execution(self, folder: str) -> str:
        """The name of the attempt in this folder, which stays the same when other runs reuse its result."""
        return f"{self.token}/{folder}"

    def displacement(self, run: RunFolder) -> str | None:
        """A message if `run` is not the folder that was submitted."""
        with outages.ignoring_absence():
            if os.path.samefile(self.folder, run.path):
                return None
        return f"it was moved or copied from {self.folder}, where its jobs and paths belong"


class _Versioned(Struct):
    """As much of run.json as every format has."""

    format: int


def read_info(run: RunFolder) -> RunInfo:
    try:
        found = read_record(run.info, _Versioned).format
    except (FileNotFoundError, NotADirectoryError):
        raise BadInput(f"{run.path} is not a run's folder; `hpcwdl list` shows your runs") from None
    if found > FORMAT:
        raise BadInput(f"{run.path} was made by a newer hpcwdl (format {found}); upgrade to open it")
    info = read_record(run.info, RunInfo)
    if info.through_home and info.folder == run.path:
        keep_name(run.path)
    return info


def release_tag() -> str:
    """Changes with each installation, so that a cache is read only by the code that wrote it."""
    return f"{hpcwdl.__version__} {os.stat(hpcwdl.__file__).st_mtime_ns}"


def save_environment(run: RunFolder, environment: Mapping[str, str]) -> None:
    # The standard library's JSON, since a variable may hold bytes that are not UTF-8.
    write_atomically(run.environment, json.dumps(dict(environment)).encode(), mode=0o600)


def read_environment(run: RunFolder) -> dict[str, str]:
    """The environment at submission; this process's own once the run has succeeded, or for another user."""
    try:
        return dict(json.loads(read_bytes(run.environment)))
    except (FileNotFoundError, PermissionError):
        return dict(os.environ)
    except ValueError as error:
        raise Damaged(run.environment, error) from None


def is_own(run: RunFolder, info: RunInfo) -> bool:
    """Whether the run is this user's, so that the templates and programs that it names may be run.

    run.json can claim any user, so the file's owner must agree.
    """
    return info.user == os.getuid() and os.stat(run.info).st_uid in (info.user, _NOBODY)
