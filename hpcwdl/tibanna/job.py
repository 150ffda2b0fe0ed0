"""Tibanna jobs as the run's folder stores them."""

from msgspec import Struct, field

from hpcwdl.model import CustomError, Request
from hpcwdl.store.files import read_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.tes.task import JobLog, TesInput, TesTask
from hpcwdl.tibanna.targets import Targets


class DiskRule(Struct):
    """An ebs_size such as 3x, whose inputs other jobs have yet to make."""

    factor: float
    as_is: bool
    inputs: list[TesInput]


class WorkflowInstance(Struct):
    """A job's place among the instances of one WDL workflow."""

    group: int
    workflow: str  # its name, which qualifies the outputs
    file_outputs: list[str]
    targets: Targets
    env: dict[str, str]


class TibannaJob(Struct, omit_defaults=True):
    """One Tibanna job: what it runs, what it asks for and what it waits for."""

    jobid: str
    request: Request
    job_log: JobLog = field(name="logbook")
    task: TesTask | None = None  # the job itself; for WDL, what stages its inputs, if anything must
    instance: WorkflowInstance | None = None
    disk_rule: DiskRule | None = None
    after_jobs: list[int] = []
    after_runs: list[str] = []  # their folders
    custom_errors: list[CustomError] = []


class TibannaJobs(Struct):
    """All the Tibanna jobs of one run."""

    name: str
    folder: str  # where they were submitted
    jobs: list[TibannaJob]
    groups: list[list[int]]  # jobs of one WDL workflow that start together, in the order of its instances

    def key(self, number: int) -> str:
        return self.name if len(self.jobs) == 1 else f"{self.name}[{number}]"


def jobs_file(run: RunFolder) -> str:
    return f"{run.documents}/jobs.json"


def names_file(run: RunFolder) -> str:
    """The jobids and run names by which a later job may depend on this run."""
    return f"{run.documents}/job-names.json"


def group_folder(group: int) -> str:
    return f"wdl-{group}"


def read_jobs(run: RunFolder) -> TibannaJobs:
    return read_record(jobs_file(run), TibannaJobs)
