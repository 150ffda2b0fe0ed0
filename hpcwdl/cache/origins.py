"""Notes for a run's provenance: the digests of its images, and the runs that reused results came from."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress

from hpcwdl import log
from hpcwdl.model import Image, digest_in_name
from hpcwdl.scheduler.allocation import node_name
from hpcwdl.store.files import mark, read_bytes, write_atomically
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.host_clocks import note_clock
from hpcwdl.store.notes import note_path, read_note, write_note
from hpcwdl.store.queue import AttemptSpec
from hpcwdl.store.registry import state_folder

IMAGE_NOTE = "image"  # an image's digest, by its mark in fingerprints
RUN_NOTE = "run"  # a run's folder, by its token


def sha256_of(path: str) -> str:
    total = hashlib.sha256()
    with open(path, "rb") as stream:
        while piece := stream.read(1 << 20):
            total.update(piece)
    return total.hexdigest()


class NodeNotes:
    """Notes what only a node can tell: its clock, and the digests of the images that it is given."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._noted: set[str] = set()

    def add(self, spec: AttemptSpec, marks: Iterable[tuple[str, str]]) -> None:
        """`marks` has a mark and a name for each image."""
        if not self._noted:
            self._noted.add(node_name())
            note_clock(self._run, node_name())
        images = {image.reference: image for image in spec.images}
        for image_mark, name in marks:
            if image_mark not in self._noted:
                self._noted.add(image_mark)
                _note_image(self._run, images[name], image_mark, spec.tries.serial)


def _note_image(run: RunFolder, image: Image, image_mark: str, serial: int) -> None:
    """Record an image's digest. Only one shard reads the image; if that one dies, its next attempt does."""
    place = note_path(run, IMAGE_NOTE, image_mark)
    if os.path.exists(place):
        return
    with log.tolerating(f"take the digest of {image.reference}", OSError):
        os.makedirs(run.cache, exist_ok=True)
        if mark(f"{run.cache}/digesting-{image_mark}-{serial}"):
            write_note(run, IMAGE_NOTE, image_mark, _digest(image, image_mark))


def _digest(image: Image, image_mark: str) -> str:
    """The registry's digest if the image is named by one, else its file's. A sandbox folder has none."""
    if named := digest_in_name(image.reference):
        return named
    if os.path.isdir(image.path):
        return ""
    remembered = f"{state_folder()}/image-digests/{image_mark}"
    with suppress(FileNotFoundError):
        return read_bytes(remembered).decode()
    digest = f"sha256:{sha256_of(image.path)}"
    with log.tolerating("keep an image's digest for later runs", OSError):
        os.makedirs(os.path.dirname(remembered), exist_ok=True)
        write_atomically(remembered, digest.encode())
    return digest


def copy_note(
    source: RunFolder, run: RunFolder, kind: str, subject: str, otherwise: str | None = None
) -> None:
    """Copy a note from the run that a result is taken from, since that run may be deleted later."""
    text = read_note(source, kind, subject) or otherwise
    if text is not None:
        write_note(run, kind, subject, text)
