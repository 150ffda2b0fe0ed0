"""Checking and making the folder that `submit --publish` delivers to."""

import os

from hpcwdl.api.documents import PathLike
from hpcwdl.errors import BadInput
from hpcwdl.links import real_path
from hpcwdl.paths import is_within
from hpcwdl.store.folder import RunFolder
from hpcwdl.transfer.urls import is_url


def publishing_folder(given: PathLike | None, run: RunFolder, *, overwrite: bool) -> str | None:
    if given is None:
        if overwrite:
            raise BadInput("--overwrite goes with --publish DIR")
        return None
    # pathlib has made s3:/ of s3://.
    if not os.fspath(given) or is_url(os.fspath(given).replace(":/", "://", 1)):
        raise BadInput("--publish takes a folder that the nodes can write to, not a URL or an empty name")
    folder = real_path(os.path.expanduser(given))
    if is_within(folder, run.path):
        raise BadInput(f"--publish: {given} lies in the run's folder; choose a place outside it")
    return folder


def begin_publishing(run: RunFolder, folder: str | None) -> None:
    """Makes the folder and its manifest, so that a fault shows now and not when the first sample ends."""
    if folder is not None:
        from hpcwdl.results.by_label import LabelDelivery
        from hpcwdl.results.output_files import OutputFinder

        try:
            LabelDelivery(OutputFinder(run), folder, link=False, overwrite=False).begin()
        except OSError as error:
            raise BadInput(
                f"--publish: cannot write to {folder}: {error.strerror}; choose another folder"
            ) from None
