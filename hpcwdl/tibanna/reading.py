"""Reading the descriptions of one submission, and checking all that needs neither inputs nor a network."""

import re
import secrets
import string
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hpcwdl.errors import BadInput, Problems
from hpcwdl.frontend import Notify, Submission
from hpcwdl.model import Json, Request
from hpcwdl.site.settings import Site
from hpcwdl.tes.reading import parsed_document
from hpcwdl.tes.schema import as_text
from hpcwdl.tibanna import cwl
from hpcwdl.tibanna.inputs import InputLayout, object_place
from hpcwdl.tibanna.schema import FieldError, JobDescription, Language, read_description, unused_fields
from hpcwdl.tibanna.sizing import read_disk, read_request
from hpcwdl.tibanna.targets import Targets, read_targets
from hpcwdl.tibanna.workflow_files import WorkflowFiles, find_workflow

MAX_JOBS = 100_000
_JOBID_LENGTH = 12


@dataclass
class CheckedDescription:
    """A description that has been read and checked, but not yet made into a job."""

    origin: str  # its file, and its position if that has several; for messages
    document: dict[str, Json]
    description: JobDescription
    language: Language
    jobid: str
    log_stem: str
    request: Request
    layout: InputLayout
    targets: Targets
    env: dict[str, str]
    workflow: WorkflowFiles | None


@contextmanager
def reporting(problems: Problems, origin: str) -> Iterator[None]:
    """Add a FieldError from the block to `problems`, under the name of its description."""
    try:
        yield
    except FieldError as error:
        problems.add(f"{origin}: {error}")


def is_description(document: Json) -> bool:
    return (
        isinstance(document, dict) and "args" in document and not document.keys() & {"executors", "template"}
    )


def read_descriptions(submission: Submission, site: Site, notify: Notify) -> list[CheckedDescription]:
    problems = Problems()
    descriptions = []
    for file, origin, document in _documents(submission):
        if not is_description(document):
            problems.add(f"{origin}: is not a Tibanna job description, which has args and config")
            continue
        with reporting(problems, origin):
            descriptions.append(_check_description(file, origin, document, site, problems))
        if len(descriptions) > MAX_JOBS:
            raise BadInput(f"{origin}: more than {MAX_JOBS:,} jobs; submit them in parts")
    problems.raise_any()
    _notify_unused(descriptions, notify)
    return descriptions


def _documents(submission: Submission) -> Iterator[tuple[Path, str, Json]]:
    options = (
        submission.inputs,
        submission.task,
        submission.rows is not None,
        submission.once,
        submission.label,
        submission.partials,
        submission.assignments,
    )
    if any(options) or submission.repeat is not None:
        raise BadInput(
            f"{submission.files[0]}: a Tibanna job takes all its inputs from its description, so -i, --task, "
            "--rows, --label, --once, --repeat, --partials and NAME=VALUE do not apply"
        )
    for file in submission.files:
        document = parsed_document(submission, file)
        if isinstance(document, list):
            yield from ((file, f"{file}[{position}]", one) for position, one in enumerate(document))
        else:
            yield file, str(file), document


def _check_description(
    file: Path, origin: str, document: dict[str, Json], site: Site, problems: Problems
) -> CheckedDescription:
    description = read_description(document)
    args, config, language = description.args, description.config, description.language
    jobid = description.jobid or "".join(
        secrets.choice(string.ascii_letters + string.digits) for _ in range(_JOBID_LENGTH)
    )
    layout, request, workflow = InputLayout(language, site.buckets), Request(), None
    for section in ("input_files", "secondary_files"):
        for key, value in getattr(args, section).items():
            with reporting(problems, origin):
                layout.add(section, key, value)
    with reporting(problems, origin):
        request = read_request(config, site.instance_types)
        read_disk(config)
    with reporting(problems, origin):
        workflow = None if language == "shell" else find_workflow(args, language, file, site.buckets)
    targets = read_targets(args, site.buckets)
    for field, problem in _problems_in(description, jobid, targets):
        problems.add(f"{origin}: {field}: {problem}")
    if language == "cwl":
        cwl.read_arguments(args)
    log_stem = object_place(config.log_bucket, "", site.buckets, "config.log_bucket") + jobid
    env = {name: as_text(value) for name, value in args.input_env.items() if value is not None}
    return CheckedDescription(
        origin, document, description, language, jobid, log_stem, request, layout, targets, env, workflow
    )


def _problems_in(description: JobDescription, jobid: str, targets: Targets) -> Iterator[tuple[str, str]]:
    args, language = description.args, description.language
    runs_command = language in ("shell", "snakemake")
    if not re.fullmatch(r"[^/\x00-\x1f]{1,150}", jobid):
        yield "jobid", "names the job's log files, so it must be short and have no '/'"
    for name in ("container_image", "command") if runs_command else ():
        if not getattr(args, name):
            yield f"args.{name}", f"is missing; a {language} job needs it"
    if "\0" in "".join(args.command or ""):
        yield "args.command", "has a NUL character"
    for name in args.input_env:
        if not (name.isidentifier() and name.isascii()):
            yield f"args.input_env.{name}", "cannot name an environment variable"
    for name, target in targets.primary.items():
        if runs_command and not name.startswith("/"):
            yield (
                target.field,
                f"a {language} job has no named outputs; write a key like file:///data1/out/NAME",
            )
        elif language == "wdl" and name.startswith("/"):
            yield target.field, "WDL tasks do not write to /data1; name one of the workflow's outputs"
    for prefix, errors in (("", description.custom_errors), ("args.", args.custom_errors)):
        for position, custom in enumerate(errors):
            try:
                re.compile(custom.pattern)
            except (re.error, OverflowError, RecursionError) as error:
                yield f"{prefix}custom_errors[{position}].pattern", f"is not a regular expression: {error}"


def _notify_unused(descriptions: list[CheckedDescription], notify: Notify) -> None:
    cloud: dict[str, None] = {}
    unknown: dict[str, None] = {}
    for checked in descriptions:
        own_cloud, own_unknown = unused_fields(checked.document)
        cloud |= dict.fromkeys(
            own_cloud + ["run_args"] * bool(checked.language != "cwl" and checked.description.args.run_args)
        )
        unknown |= dict.fromkeys(own_unknown)
    if cloud:
        notify(f"ignoring cloud-only fields: {', '.join(cloud)}")
    if unknown:
        notify(f"ignoring unknown fields: {', '.join(unknown)}")
    if without_size := [
        checked.origin for checked in descriptions if not (checked.request.cpu and checked.request.memory)
    ]:
        notify(
            f"{without_size[0]}: with no instance_type, the site's defaults stand in for a missing cpu or mem"
        )
