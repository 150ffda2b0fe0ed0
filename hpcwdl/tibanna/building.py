"""Turning understood descriptions into the jobs of a run."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hpcwdl.errors import BadInput, Problems, did_you_mean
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
from hpcwdl.tibanna.dependencies import Directory, dependency_names, refuse_cycles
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
from hpcwdl.tibanna.reading import Draft, reporting
from hpcwdl.tibanna.schema import FieldError, as_list, public_record
from hpcwdl.tibanna.sizing import disks, disks_for_inputs, read_disk
from hpcwdl.tibanna.targets import path_outputs
from hpcwdl.tibanna.workflow_files import WorkflowFiles
from hpcwdl.transfer.lists import Transfer, files_at, images_named
from hpcwdl.transfer.urls import TransferError, is_url


def shell_text(command: str | list[str]) -> str:
    """Tibanna passes a command through a double-quoted assignment, so files escape $, ` and \\ once."""
    return re.sub(r"\\([$`\\])", r"\1", "; ".join(as_list(command)))


def common_name(drafts: list[Draft]) -> str:
    names = set()
    for draft in drafts:
        description = draft.description
        stem = Path(draft.workflow.names[0]).stem if draft.workflow and draft.language != "snakemake" else ""
        names.add(description.args.app_name or description.app_name or stem)
    return run_name(names.pop() if len(names) == 1 else "", "job")


def _by_file(problem: str, labels: dict[str, str]) -> str:
    """Name a job by its file, where a message about its workflow's inputs has its key."""
    key, _, rest = problem.partition(": ")
    return f"{labels[key]}: args.input_files or input_parameters: {rest}" if key in labels else problem


class Builder:
    """Makes a run's jobs from its descriptions, and stores them with their workflows."""

    def __init__(self, drafts: list[Draft], run: RunFolder, site: Site, checking: bool = False) -> None:
        """When only `checking`, nothing is looked for but the workflows' files."""
        self._checking = checking
        self._drafts = drafts
        self._run = run
        self._site = site
        self._problems = Problems()
        self._jobs = TibannaJobs(common_name(drafts), os.getcwd(), [], [])
        self._copies: dict[WorkflowFiles, str] = {}
        self._cwl: dict[WorkflowFiles, list[Json]] = {}

    def build(self) -> Prepared:
        """Raises BadInput."""
        jobs, names = self._jobs.jobs, self._names()
        directory = Directory(names)
        for number, draft in enumerate(self._drafts):
            jobs.append(self._job(draft))
            with reporting(self._problems, draft.label):
                for name in dependency_names(draft.description):
                    if name in names or not self._checking:
                        directory.link(jobs[number], number, name)
                if not self._checking:
                    self._check_needs(draft, jobs[number])
                    self._size_disk(draft, jobs[number])
                if draft.language != "wdl":
                    jobs[number].task = self._task(draft)
        self._refuse_clashes()
        self._problems.raise_any()
        refuse_cycles(jobs)
        os.makedirs(self._run.documents, exist_ok=True)
        workflows = self._prepare_workflows()
        self._problems.raise_any()
        write_atomically(jobs_file(self._run), msgspec.json.encode(self._jobs))
        write_atomically(names_file(self._run), msgspec.json.encode(list(names)))
        plain = [job for job in jobs if job.task and not job.instance]
        name = self._jobs.name
        return Prepared(
            self._jobs.name,
            uses_images=any(job.task and job.task.images() for job in plain)
            or any(one.uses_images for one in workflows),
            chained=bool(workflows) or any(job.after_jobs for job in jobs),
            totals={self._jobs.name: len(plain)} if plain else {},
            calls=[
                *[(name, name)] * bool(plain),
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
        """What a job depends on may be what makes its inputs, so those are not fetched ahead."""
        jobs = self._jobs.jobs
        for job in (job for job in jobs if job.task):
            assert job.task
            yield from images_named(image_choices(job.task.images(), self._jobs.folder))
            yield from files_at(() if job.after_jobs or job.after_runs else sources_of(job.task.inputs))
        for numbers, workflow in zip(self._jobs.groups, workflows, strict=True):
            waits = jobs[numbers[0]].after_jobs or jobs[numbers[0]].after_runs
            yield from (each for each in workflow.transfers if each.kind == "image" or not waits)

    def _names(self) -> dict[str, list[int]]:
        names = defaultdict(list)
        jobids: dict[str, str] = {}
        for number, draft in enumerate(self._drafts):
            if draft.jobid in jobids:
                self._problems.add(f"{draft.label}: jobid: {jobids[draft.jobid]} has the same one")
            jobids[draft.jobid] = draft.label
            for name in filter(None, (draft.jobid, draft.description.config.run_name)):
                names[name].append(number)
        return dict(names)

    def _job(self, draft: Draft) -> TibannaJob:
        command = shell_text(draft.description.args.command or "")
        secrets = secrets_among(draft.env.items()) + (url_secrets(command) if "://" in command else [])
        record = public_record(draft.document, secrets)
        record["Job"] = {"JOBID": draft.jobid, "run": self._run.path}
        errors = draft.description.args.custom_errors + draft.description.custom_errors
        logbook = JobLog(draft.log_stem, record, secrets=secrets)
        return TibannaJob(draft.jobid, draft.request, logbook, custom_errors=errors)

    def _check_needs(self, draft: Draft, job: TibannaJob) -> None:
        if draft.language == "cwl":
            cwl.require_cwltool()
        places = {"config.log_bucket": draft.log_stem}
        places |= {target.field: target.place for target in draft.targets.primary.values()}
        for field, source in draft.layout.sources:
            places[field] = place = source.url or ""
            # What a job depends on may be what makes its inputs.
            if not (is_url(place) or job.after_jobs or job.after_runs or os.path.exists(place)):
                self._problems.add(f"{draft.label}: {field}: {place} does not exist")
        for field, place in places.items():
            if is_url(place) and find_spec("s3fs") is None:
                advice = "map its bucket under [buckets] in the site file, or pip install 'hpcwdl[s3]'"
                raise FieldError(field, f"{place} is on S3; {advice}")

    def _size_disk(self, draft: Draft, job: TibannaJob) -> None:
        number, multiplies = read_disk(draft.description.config)
        as_is = draft.description.config.ebs_size_as_is
        inputs = [source for _, source in draft.layout.sources]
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
        if workflow not in self._copies:
            folder = f"{self._run.documents}/workflow-{len(self._copies)}"
            workflow.copy_to(folder)
            self._copies[workflow] = folder
        return self._copies[workflow]

    def _task(self, draft: Draft) -> TesTask:
        args, layout, workflow = draft.description.args, draft.layout, draft.workflow
        if workflow:
            for name in workflow.names:
                source = f"{self._copy(workflow)}/{name}"
                layout.put(TesInput(f"{layout.workdir}/{name}", source, script=True), workflow.field(name))
        task = TesTask(
            inputs=list(layout.inputs.values()),
            outputs=[output for output, _ in path_outputs(draft.targets)],
            volumes=[ROOT, INPUT, OUT, layout.workdir],
            shared_destinations=len(self._drafts) > 1,
        )
        if workflow and draft.language == "cwl":
            if workflow not in self._cwl:
                self._cwl[workflow] = cwl.read_documents(self._copy(workflow), workflow.names)
            self._check_output_names(draft, cwl.output_names(self._cwl[workflow][0]))
            task.nested_images = list(dict.fromkeys(cwl.images_in(self._cwl[workflow])))
            cwl.complete_task(task, args, layout, draft.targets, draft.env, self._site.containers)
        else:
            command = ["sh", "-c", shell_text(args.command or "")]
            task.executors = [TesExecutor(command, args.container_image, layout.workdir, env=draft.env)]
        return task

    def _check_output_names(self, draft: Draft, known: list[str] | None, qualifier: str = "") -> None:
        for name, target in draft.targets.primary.items():
            choices = [name, *draft.targets.alternatives.get(name, ())]
            if known is None or name.startswith("/"):
                continue
            if not any(choice in known or choice.removeprefix(qualifier) in known for choice in choices):
                near = did_you_mean(name, [qualifier + other for other in known])
                self._problems.add(
                    f"{draft.label}: {target.field}: the workflow has no such file output{near}"
                )

    def _refuse_clashes(self) -> None:
        destinations = Destinations()
        for number, draft in enumerate(self._drafts):
            for output, target in path_outputs(draft.targets):
                place = join(target.place, output.file_name) if output.file_name else target.place
                destinations.add(normal_destination(place, ""), number, target.field)
            named = [(name, [target]) for name, target in draft.targets.primary.items()]
            for name, targets in (*named, *draft.targets.secondary.items()):
                for target in targets:
                    # What goes under a prefix has no name yet; the runner guards those places.
                    if not name.startswith("/") and not target.place.endswith("/"):
                        destinations.add(normal_destination(target.place, ""), number, target.field)
        for clash in destinations.clashes():
            other = "another target" if clash.first == clash.second else self._drafts[clash.first].label
            label = self._drafts[clash.second].label
            self._problems.add(
                f"{label}: {clash.field}: {other} also delivers to {clash.place}; make them differ"
            )

    def _prepare_workflows(self) -> list[Prepared]:
        """A plan's instances all start at once, so jobs share one only if they become ready together."""
        groups: dict[tuple[WorkflowFiles, object], list[int]] = defaultdict(list)
        for number, (draft, job) in enumerate(zip(self._drafts, self._jobs.jobs, strict=True)):
            if draft.workflow and draft.language == "wdl":
                gate = number if draft.layout.rearranged else (tuple(job.after_jobs), tuple(job.after_runs))
                groups[draft.workflow, gate].append(number)
        prepared = []
        for (workflow, _), numbers in groups.items():
            with reporting(self._problems, self._drafts[numbers[0]].label):
                prepared.append(self._prepare_group(workflow, numbers))
        return prepared

    def _prepare_group(self, workflow: WorkflowFiles, numbers: list[int]) -> Prepared:
        from hpcwdl.wdl.frontend import prepare_instances
        from hpcwdl.wdl.language.types import holds_paths
        from hpcwdl.wdl.stored import Copy

        group = len(self._jobs.groups)
        self._jobs.groups.append(numbers)
        main = workflow.place(workflow.names[0])
        if main.startswith("s3://"):
            main = f"{self._copy(workflow)}/{workflow.names[0]}"
        prefixes = {self._jobs.key(number): self._drafts[number].label for number in numbers}
        inputs = [self._wdl_inputs(number) for number in numbers]
        try:
            prepared = prepare_instances(
                main, inputs, self._run, group_folder(group), prefixes=list(prefixes), check_files=False
            )
        except BadInput as error:
            raise BadInput("\n".join(_by_file(line, prefixes) for line in str(error).split("\n"))) from None
        declared = Copy(self._run, group_folder(group)).program().target(None).outputs
        outputs = [output.label for output in declared if holds_paths(output.type)]
        for number in numbers:
            draft = self._drafts[number]
            self._check_output_names(draft, outputs, f"{prepared.name}.")
            self._jobs.jobs[number].instance = WorkflowInstance(
                group, prepared.name, outputs, draft.targets, draft.env
            )
        return prepared

    def _wdl_inputs(self, number: int) -> dict[str, Json]:
        """Objects in a folder are used where they are, unless they must be renamed or brought together."""
        draft = self._drafts[number]
        layout, root = draft.layout, f"{self._run.downloads}/job-{number}"
        if layout.rearranged:
            self._jobs.jobs[number].task = TesTask(inputs=list(layout.inputs.values()), root=root)
        in_place = {source.path: source.url for _, source in layout.sources}

        def on_host(text: str) -> Json:
            if not is_within(text, ROOT):
                return text
            return root + text if layout.rearranged else in_place.get(text, text)

        return map_texts(layout.arguments | draft.description.args.input_parameters, on_host)  # type: ignore[no-any-return]
