"""The jobs and runs that a job waits for."""

import os
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import msgspec

from hpcwdl.errors import BadInput
from hpcwdl.store.files import read_bytes
from hpcwdl.store.registry import find_run, registered
from hpcwdl.tibanna.job import TibannaJob, names_file
from hpcwdl.tibanna.schema import FieldError, JobDescription, as_list


def dependency_names(description: JobDescription) -> list[str]:
    """The jobids and run names that a job waits for. An execution's ARN ends with its run_name."""
    for given in (description.dependency, description.args.dependency, description.config.dependency):
        if given and (names := as_list(given.exec_arn) + as_list(given.job_id)):
            return [name.rpartition(":")[2] if name.startswith("arn:") else name for name in names if name]
    return []


class DependencyFinder:
    """Looks a name up among the jobs submitted together, then among the user's runs."""

    def __init__(self, jobs_by_name: dict[str, list[int]]) -> None:
        self._jobs = jobs_by_name

    def add_dependency(self, job: TibannaJob, number: int, name: str) -> None:
        if others := [other for other in self._jobs.get(name, ()) if other != number]:
            job.after_jobs = sorted({*job.after_jobs, *others})
            return
        try:
            folder = find_run(name).path
        except BadInput as error:
            if name not in self._earlier_runs:
                raise FieldError(
                    "dependency", f"no job has the jobid or run_name {name!r}, and {error}"
                ) from None
            folder = self._earlier_runs[name]
        job.after_runs = sorted({*job.after_runs, folder})

    @cached_property
    def _earlier_runs(self) -> dict[str, str]:
        """The newest run that has a job of each name."""
        found = []
        for run in registered().values():
            with suppress(OSError, msgspec.DecodeError):
                names = msgspec.json.decode(read_bytes(names_file(run)), type=list[str])
                found.append((os.path.getmtime(names_file(run)), run.path, names))
        return {name: path for _, path, names in sorted(found) for name in names}


def refuse_cycles(jobs: list[TibannaJob]) -> None:
    try:
        TopologicalSorter({number: job.after_jobs for number, job in enumerate(jobs)}).prepare()
    except CycleError as error:
        circle = " -> ".join(jobs[number].jobid for number in error.args[1])
        raise BadInput(f"dependency: these jobs wait for each other: {circle}") from None
