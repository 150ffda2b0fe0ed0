"""Checking and making the folder that `submit --publish` delivers to."""

import os
from typing import TYPE_CHECKING

from hpcwdl.api.documents import PathLike
from hpcwdl.errors import BadInput
from hpcwdl.links import real_path
from hpcwdl.paths import is_within
from hpcwdl.site.settings import Site
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import Layout, RunInfo
from hpcwdl.transfer.buckets import mapped
from hpcwdl.transfer.urls import is_url, local_path

if TYPE_CHECKING:
    from hpcwdl.wdl.options import WorkflowOptions

_OUTPUTS_DIR = "final_workflow_outputs_dir"


def publishing_place(
    given: PathLike | None, options: "WorkflowOptions", run: RunFolder, site: Site, *, overwrite: bool
) -> tuple[str | None, Layout]:
    """The folder and its layout. With --publish, the options' own folder is listed as ignored."""
    if given is None and options.outputs_dir:
        try:
            folder = mapped(local_path(options.outputs_dir) or options.outputs_dir, site.buckets)
        except ValueError as error:
            raise BadInput(f"{_OUTPUTS_DIR}: {error}") from None
        return _checked(folder, _OUTPUTS_DIR, run), "relative" if options.relative_paths else "calls"
    if given is None and overwrite:
        raise BadInput(f"--overwrite goes with --publish DIR, or with {_OUTPUTS_DIR} in --options")
    if options.outputs_dir:
        options.ignored.append(f"{_OUTPUTS_DIR} (--publish takes its place)")
    return None if given is None else _checked(os.fspath(given), "--publish", run), "labels"


def _checked(given: str, option: str, run: RunFolder) -> str:
    # pathlib has made s3:/ of s3://.
    if not given or is_url(given.replace(":/", "://", 1)):
        raise BadInput(f"{option} takes a folder that the nodes can write to, not a URL or an empty name")
    folder = real_path(os.path.expanduser(given))
    if is_within(folder, run.path):
        raise BadInput(f"{option}: {given} lies in the run's folder; choose a place outside it")
    return folder


def begin_publishing(run: RunFolder, info: RunInfo) -> None:
    """Make the folder and its manifest, so that an error shows now and not when the first sample ends."""
    if (folder := info.publish) is not None:
        from hpcwdl.results.by_label import LabelDelivery
        from hpcwdl.results.output_files import OutputFinder

        try:
            LabelDelivery(OutputFinder(run), folder, link=False, overwrite=False).begin()
        except OSError as error:
            option = "--publish" if info.publish_layout == "labels" else _OUTPUTS_DIR
            raise BadInput(
                f"{option}: cannot write to {folder}: {error.strerror}; choose another folder"
            ) from None
