"""Turning checked descriptions into the jobs of a run."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hpcwdl.errors import BadInput, Problems, did_you_mean, install_advice
from hpcwdl.frontend import Prepared
from hpcwdl.json_values import map_texts
from hpcwdl.masking import secrets_among, url_secrets
from hpcwdl.model import Json
from hpcwdl.paths import is_within
from hpcwdl.site.settings import Site
from hpcwdl.store.files import write_atomically
from hpcwdl.store.folder import RunFolder
from hpcwdl.tes.destinations import Destinations, normal_destination
from hpcwdl.tes.places import join
from hpcwdl.tes.plan import image_choices
from hpcwdl.tes.reading import run_name
from hpcwdl.tes.task import JobLog, TesExecutor, TesInput, TesTask
from hpcwdl.tes.url_inputs import sources_of
from hpcwdl.tibanna import cwl
from hpcwdl.tibanna.dependencies import DependencyFinder, dependency_names, refuse_cycles
from hpcwdl.tibanna.inputs import INPUT, OUT, ROOT
from hpcwdl.tibanna.job import (
    DiskRule,
    TibannaJob,
    TibannaJobs,
    WorkflowInstance,
    group_folder,
    jobs_file,
    names_file,
)
from hpcwdl.tibanna.plan import DELIVER, STAGE
from hpcwdl.tibanna.reading import CheckedDescription, reporting
from hpcwdl.tibanna.schema import FieldError, as_list, public_record
from hpcwdl.tibanna.sizing import disks, disks_for_inputs, read_disk
from hpcwdl.tibanna.targets import path_outputs
from hpcwdl.tibanna.workflow_files import WorkflowFiles
from hpcwdl.transfer.lists import Transfer, files_at, images_named
from hpcwdl.transfer.urls import TransferError, is_url


def shell_text(command: str | list[str]) -> str:
    """A job's command as the shell gets it.

    Tibanna passes it through a double-quoted assignment, so descriptions escape $, ` and backslash once.
    """
    return re.sub(r"\\([$`\\])", r"\1", "; ".join(as_list(command)))


def common_name(descriptions: list[CheckedDescription]) -> str:
    """The run's name: the jobs' app_name or workflow where all have the same, else "job"."""
    names = set()
    for checked in descriptions:
        description = checked.description
        stem = (
            Path(checked.workflow.names[0]).stem
            if checked.workflow and checked.language != "snakemake"
            else ""
        )
        names.add(description.args.app_name or description.app_name or stem)
    return run_name(names.pop() if len(names) == 1 else "", "job")


def _by_file(problem: str, origins: dict[str, str]) -> str:
    """Name a job by its file, where a message about its workflow's inputs has its key."""
    key, _, rest = problem.partition(": ")
    return f"{origins[key]}: args.input_files or input_parameters: {rest}" if key in origins else problem


class JobsBuilder:
    """Makes a run's jobs from its descriptions, and stores them with their workflows."""

    def __init__(
        self, descriptions: list[CheckedDescription], run: RunFolder, site: Site, only_checking: bool = False
    ) -> None:
        """With `only_checking`, inputs and dependencies need not exist, but workflows' files must."""
        self._only_checking = only_checking
        self._descriptions = descriptions
        self._run = run
        self._site = site
        self._problems = Problems()
        self._jobs = TibannaJobs(common_name(descriptions), os.getcwd(), [], [])
        self._copies: dict[WorkflowFiles, str] = {}
        self._cwl: dict[WorkflowFiles, list[Json]] = {}

    def build(self) -> Prepared:
        """Check what needs all the jobs or their files, and store the jobs. Raises BadInput."""
        jobs, names = self._jobs.jobs, self._names()
        dependencies = DependencyFinder(names)
        for number, checked in enumerate(self._descriptions):
            jobs.append(self._job(checked))
            with reporting(self._problems, checked.origin):
                for name in dependency_names(checked.description):
                    if name in names or not self._only_checking:
                        dependencies.add_dependency(jobs[number], number, name)
                if not self._only_checking:
                    self._check_requirements(checked, jobs[number])
                    self._size_disk(checked, jobs[number])
                if checked.language != "wdl":
                    jobs[number].task = self._task(checked)
        self._refuse_clashes()
        self._problems.raise_any()
        refuse_cycles(jobs)
        os.makedirs(self._run.documents, exist_ok=True)
        workflows = self._prepare_workflows()
        self._problems.raise_any()
        write_atomically(jobs_file(self._run), msgspec.json.encode(self._jobs))
        write_atomically(names_file(self._run), msgspec.json.encode(list(names)))
        single_shard = [job for job in jobs if job.task and not job.instance]
        name = self._jobs.name
        return Prepared(
            self._jobs.name,
            uses_images=any(job.task and job.task.images() for job in single_shard)
            or any(one.uses_images for one in workflows),
            chained=bool(workflows) or any(job.after_jobs for job in jobs),
            totals={self._jobs.name: len(single_shard)} if single_shard else {},
            calls=[
                *[(name, name)] * bool(single_shard),
                *((step, f"{name}.{step}") for step in (STAGE, DELIVER) if workflows),
                *(call for one in workflows for call in one.calls),
            ],
            foreseen=[shard for one in workflows for shard in one.foreseen],
            imported=[
                *(path for one in workflows for path in one.imported),
                *(workflow.place(name) for workflow in self._copies for name in workflow.names),
            ],
            transfers=list(dict.fromkeys(self._transfers(workflows))),
        )

    def _transfers(self, workflows: list[Prepared]) -> Iterator[Transfer]:
        """What can be fetched ahead. That excludes the inputs of a job that waits for others."""
        jobs = self._jobs.jobs
        for job in (job for job in jobs if job.task):
            assert job.task
            yield from images_named(image_choices(job.task.images(), self._jobs.folder))
            yield from files_at(() if job.after_jobs or job.after_runs else sources_of(job.task.inputs))
        for numbers, workflow in zip(self._jobs.groups, workflows, strict=True):
            waits = jobs[numbers[0]].after_jobs or jobs[numbers[0]].after_runs
            yield from (each for each in workflow.transfers if each.kind == "image" or not waits)

    def _names(self) -> dict[str, list[int]]:
        """The numbers of the jobs that have each jobid or run_name."""
        names = defaultdict(list)
        jobids: dict[str, str] = {}
        for number, checked in enumerate(self._descriptions):
            if checked.jobid in jobids:
                self._problems.add(f"{checked.origin}: jobid: {jobids[checked.jobid]} has the same one")
            jobids[checked.jobid] = checked.origin
            for name in filter(None, (checked.jobid, checked.description.config.run_name)):
                names[name].append(number)
        return dict(names)

    def _job(self, checked: CheckedDescription) -> TibannaJob:
        command = shell_text(checked.description.args.command or "")
        secrets = secrets_among(checked.env.items()) + (url_secrets(command) if "://" in command else [])
        record = public_record(checked.document, secrets)
        record["Job"] = {"JOBID": checked.jobid, "run": self._run.path}
        errors = checked.description.args.custom_errors + checked.description.custom_errors
        job_log = JobLog(checked.log_stem, record, secrets=secrets)
        return TibannaJob(checked.jobid, checked.request, job_log, custom_errors=errors)

    def _check_requirements(self, checked: CheckedDescription, job: TibannaJob) -> None:
        if checked.language == "cwl":
            cwl.require_cwltool()
        places = {"config.log_bucket": checked.log_stem}
        places |= {target.field: target.place for target in checked.targets.primary.values()}
        for field, source in checked.layout.sources:
            places[field] = place = source.url or ""
            # The jobs that it waits for may be what makes its inputs.
            if not (is_url(place) or job.after_jobs or job.after_runs or os.path.exists(place)):
                self._problems.add(f"{checked.origin}: {field}: {place} does not exist")
        for field, place in places.items():
            if is_url(place) and find_spec("s3fs") is None:
                advice = f"map its bucket under [buckets] in the site file, or {install_advice('s3')}"
                raise FieldError(field, f"{place} is on S3; {advice}")

    def _size_disk(self, checked: CheckedDescription, job: TibannaJob) -> None:
        number, multiplies = read_disk(checked.description.config)
        as_is = checked.description.config.ebs_size_as_is
        inputs = [source for _, source in checked.layout.sources]
        if not multiplies:
            job.request = replace(job.request, disks=disks(number, as_is))
        elif job.after_jobs or job.after_runs:
            job.disk_rule = DiskRule(number, as_is, inputs)
        elif not self._problems.count:
            try:
                job.request = replace(job.request, disks=disks_for_inputs(number, as_is, inputs))
            except TransferError as error:
                raise FieldError("config.ebs_size", str(error)) from None

    def _copy(self, workflow: WorkflowFiles) -> str:
        """The folder with the run's copy of a workflow's files, made on first use."""
        if workflow not in self._copies:
            folder = f"{self._run.documents}/workflow-{len(self._copies)}"
            workflow.copy_to(folder)
            self._copies[workflow] = folder
        return self._copies[workflow]

    def _task(self, checked: CheckedDescription) -> TesTask:
        args, layout, workflow = checked.description.args, checked.layout, checked.workflow
        if workflow:
            for name in workflow.names:
                source = f"{self._copy(workflow)}/{name}"
                layout.put(TesInput(f"{layout.workdir}/{name}", source, script=True), workflow.field(name))
        task = TesTask(
            inputs=list(layout.inputs.values()),
            outputs=[output for output, _ in path_outputs(checked.targets)],
            volumes=[ROOT, INPUT, OUT, layout.workdir],
            shared_destinations=len(self._descriptions) > 1,
        )
        if workflow and checked.language == "cwl":
            if workflow not in self._cwl:
                self._cwl[workflow] = cwl.read_documents(self._copy(workflow), workflow.names)
            self._check_output_names(checked, cwl.output_names(self._cwl[workflow][0]))
            task.nested_images = list(dict.fromkeys(cwl.images_in(self._cwl[workflow])))
            cwl.complete_task(task, args, layout, checked.targets, checked.env, self._site.containers)
        else:
            command = ["sh", "-c", shell_text(args.command or "")]
            task.executors = [TesExecutor(command, args.container_image, layout.workdir, env=checked.env)]
        return task

    def _check_output_names(
        self, checked: CheckedDescription, known: list[str] | None, qualifier: str = ""
    ) -> None:
        for name, target in checked.targets.primary.items():
            choices = [name, *checked.targets.alternatives.get(name, ())]
            if known is None or name.startswith("/"):
                continue
            if not any(choice in known or choice.removeprefix(qualifier) in known for choice in choices):
                near = did_you_mean(name, [qualifier + other for other in known])
                self._problems.add(
                    f"{checked.origin}: {target.field}: the workflow has no such file output{near}"
                )

    def _refuse_clashes(self) -> None:
        destinations = Destinations()
        for number, checked in enumerate(self._descriptions):
            for output, target in path_outputs(checked.targets):
                place = join(target.place, output.file_name) if output.file_name else target.place
                destinations.add(normal_destination(place, ""), number, target.field)
            named = [(name, [target]) for name, target in checked.targets.primary.items()]
            for name, targets in (*named, *checked.targets.secondary.items()):
                for target in targets:
                    # What goes under a prefix has no name yet; the runner refuses a clash there.
                    if not name.startswith("/") and not target.place.endswith("/"):
                        destinations.add(normal_destination(target.place, ""), number, target.field)
        for clash in destinations.clashes():
            other = (
                "another target" if clash.first == clash.second else self._descriptions[clash.first].origin
            )
            origin = self._descriptions[clash.second].origin
            self._problems.add(
                f"{origin}: {clash.field}: {other} also delivers to {clash.place}; make them differ"
            )

    def _prepare_workflows(self) -> list[Prepared]:
        """Prepare the WDL jobs in groups. A group has one plan, so its jobs must become ready together."""
        groups: dict[tuple[WorkflowFiles, object], list[int]] = defaultdict(list)
        for number, (checked, job) in enumerate(zip(self._descriptions, self._jobs.jobs, strict=True)):
            if checked.workflow and checked.language == "wdl":
                start_condition = (
                    number if checked.layout.rearranged else (tuple(job.after_jobs), tuple(job.after_runs))
                )
                groups[checked.workflow, start_condition].append(number)
        prepared = []
        for (workflow, _), numbers in groups.items():
            with reporting(self._problems, self._descriptions[numbers[0]].origin):
                prepared.append(self._prepare_group(workflow, numbers))
        return prepared

    def _prepare_group(self, workflow: WorkflowFiles, numbers: list[int]) -> Prepared:
        from hpcwdl.wdl.frontend import prepare_instances
        from hpcwdl.wdl.stored import ProgramCopy

        group = len(self._jobs.groups)
        self._jobs.groups.append(numbers)
        main = workflow.place(workflow.names[0])
        if main.startswith("s3://"):
            main = f"{self._copy(workflow)}/{workflow.names[0]}"
        prefixes = {self._jobs.key(number): self._descriptions[number].origin for number in numbers}
        inputs = [self._wdl_inputs(number) for number in numbers]
        try:
            prepared = prepare_instances(
                main,
                inputs,
                self._run,
                group_folder(group),
                self._site,
                prefixes=list(prefixes),
                check_files=False,
            )
        except BadInput as error:
            raise BadInput("\n".join(_by_file(line, prefixes) for line in str(error).split("\n"))) from None
        declared = ProgramCopy(self._run, group_folder(group)).program().target(None).outputs
        outputs = [output.written_name for output in declared if output.type.holds_paths]
        for number in numbers:
            checked = self._descriptions[number]
            self._check_output_names(checked, outputs, f"{prepared.name}.")
            self._jobs.jobs[number].instance = WorkflowInstance(
                group, prepared.name, outputs, checked.targets, checked.env
            )
        return prepared

    def _wdl_inputs(self, number: int) -> dict[str, Json]:
        """A WDL job's inputs. Local files are used in place, unless they must be renamed or gathered."""
        checked = self._descriptions[number]
        layout, root = checked.layout, f"{self._run.downloads}/job-{number}"
        if layout.rearranged:
            self._jobs.jobs[number].task = TesTask(inputs=list(layout.inputs.values()), root=root)
        in_place = {source.path: source.url for _, source in layout.sources}

        def on_host(text: str) -> Json:
            if not is_within(text, ROOT):
                return text
            return root + text if layout.rearranged else in_place.get(text, text)

        return map_texts(layout.arguments | checked.description.args.input_parameters, on_host)  # type: ignore[no-any-return]
