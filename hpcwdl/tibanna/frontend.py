"""Tibanna job descriptions, as the rest of hpcwdl sees them."""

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
from hpcwdl.tibanna.building import Builder, common_name
from hpcwdl.tibanna.dependencies import dependency_names
from hpcwdl.tibanna.plan import JobsPlan
from hpcwdl.tibanna.reading import is_description, read_drafts, reporting
from hpcwdl.tibanna.workflow_files import WorkflowFiles
from hpcwdl.transfer.lists import Transfer, files_at, images_named
from hpcwdl.transfer.urls import is_url


def recognises(document: Json) -> bool:
    return is_description(document[0] if isinstance(document, list) and document else document)


def check(file: Path, site: Site, notify: Notify) -> str:
    """A workflow at a URL is not fetched."""
    drafts = read_drafts(Submission([file]), site, notify)
    local = [draft for draft in drafts if not (draft.workflow and is_url(draft.workflow.folder))]
    with tempfile.TemporaryDirectory() as folder:
        Builder(local, RunFolder(folder), site, checking=True).build()
    if len(drafts) == 1:
        return f"Tibanna job {common_name(drafts)}, {drafts[0].language}"
    languages = Counter(draft.language for draft in drafts)
    return (
        f"{len(drafts):,} Tibanna jobs: {', '.join(f'{count:,} {name}' for name, count in languages.items())}"
    )


def template(file: Path, task: str | None, optional: bool = False) -> Json:
    raise BadInput(f"{file}: a Tibanna job description holds its own inputs, so it has no template")


def transfers(submission: Submission, site: Site) -> list[Transfer]:
    drafts = read_drafts(submission, site, lambda _: None)
    named = filter(None, (draft.description.args.container_image for draft in drafts))
    found = images_named(image_choices(named))
    for workflow, label in {draft.workflow: draft.label for draft in drafts}.items():
        found += _workflow_transfers(workflow, label, site) if workflow else []
    for draft in (draft for draft in drafts if not dependency_names(draft.description)):
        found += files_at(sources_of(list(draft.layout.inputs.values())))
    return list(dict.fromkeys(found))


def prepare(submission: Submission, run: RunFolder, site: Site, notify: Notify) -> Prepared:
    return Builder(read_drafts(submission, site, notify), run, site).build()


def open_plan(run: RunFolder, site: Site, saved: bytes | None, seen: SeenFiles | None = None) -> Plan:
    return JobsPlan(run, saved, seen)


def _workflow_transfers(workflow: WorkflowFiles, label: str, site: Site) -> list[Transfer]:
    """Reads the workflow's documents, and so raises BadInput for a broken one."""
    problems, found = Problems(), []
    with tempfile.TemporaryDirectory() as copies, reporting(problems, label):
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
