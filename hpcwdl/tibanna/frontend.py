"""The `FrontEnd` for Tibanna job descriptions."""

import tempfile
from collections import Counter
from pathlib import Path

from hpcwdl.errors import BadInput, Problems
from hpcwdl.frontend import Notify, Plan, Prepared, Submission
from hpcwdl.model import Json
from hpcwdl.site.settings import Site
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.seen import SeenFiles
from hpcwdl.tes.plan import image_choices
from hpcwdl.tes.url_inputs import sources_of
from hpcwdl.tibanna import cwl
from hpcwdl.tibanna.building import JobsBuilder, common_name
from hpcwdl.tibanna.dependencies import dependency_names
from hpcwdl.tibanna.plan import JobsPlan
from hpcwdl.tibanna.reading import is_description, read_descriptions, reporting
from hpcwdl.tibanna.workflow_files import WorkflowFiles
from hpcwdl.transfer.lists import Transfer, files_at, images_named
from hpcwdl.transfer.urls import is_url


def recognises(document: Json) -> bool:
    return is_description(document[0] if isinstance(document, list) and document else document)


def check(submission: Submission, site: Site, notify: Notify) -> str:
    """Check the descriptions in a file. A workflow at a URL is not fetched."""
    descriptions = read_descriptions(submission, site, notify)
    local = [
        checked for checked in descriptions if not (checked.workflow and is_url(checked.workflow.folder))
    ]
    with tempfile.TemporaryDirectory() as folder:
        JobsBuilder(local, RunFolder(folder), site, only_checking=True).build()
    if len(descriptions) == 1:
        return f"Tibanna job {common_name(descriptions)}, {descriptions[0].language}"
    languages = Counter(checked.language for checked in descriptions)
    counts = ", ".join(f"{count:,} {name}" for name, count in languages.items())
    return f"{len(descriptions):,} Tibanna jobs: {counts}"


def template(submission: Submission, optional: bool = False) -> Json:
    raise BadInput(
        f"{submission.files[0]}: a Tibanna job description holds its own inputs, so it has no template"
    )


def transfers(submission: Submission, site: Site) -> list[Transfer]:
    descriptions = read_descriptions(submission, site, lambda _: None)
    named = filter(None, (checked.description.args.container_image for checked in descriptions))
    found = images_named(image_choices(named))
    for workflow, origin in {checked.workflow: checked.origin for checked in descriptions}.items():
        found += _workflow_transfers(workflow, origin, site) if workflow else []
    for checked in (checked for checked in descriptions if not dependency_names(checked.description)):
        found += files_at(sources_of(list(checked.layout.inputs.values())))
    return list(dict.fromkeys(found))


def prepare(submission: Submission, run: RunFolder, site: Site, notify: Notify) -> Prepared:
    return JobsBuilder(read_descriptions(submission, site, notify), run, site).build()


def open_plan(run: RunFolder, site: Site, saved: bytes | None, seen: SeenFiles | None = None) -> Plan:
    return JobsPlan(run, site, saved, seen)


def _workflow_transfers(workflow: WorkflowFiles, origin: str, site: Site) -> list[Transfer]:
    """The images and URLs that a workflow's documents name. Raises BadInput for a broken one."""
    problems, found = Problems(), []
    with tempfile.TemporaryDirectory() as copies, reporting(problems, origin):
        folder = copies if is_url(workflow.folder) else workflow.folder
        if folder == copies:
            workflow.copy_to(copies)
        if workflow.language == "cwl":
            found = images_named(image_choices(cwl.images_in(cwl.read_documents(folder, workflow.names))))
        elif workflow.language == "wdl":
            from hpcwdl.wdl import frontend as wdl

            found = wdl.transfers(Submission([Path(folder, workflow.names[0])]), site)
    problems.raise_any()
    return found
