"""Sending a task's outputs to their URLs."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from hpcwdl.attempt import Attempt
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.store import outages
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import digest
from hpcwdl.tes.links import CopyOut, settle_links
from hpcwdl.tes.places import climbs, declared_path, join
from hpcwdl.tes.staging import Stage, is_pattern, was_written
from hpcwdl.tes.task import TesOutput, TesTask
from hpcwdl.transfer.deliver import deliver
from hpcwdl.transfer.trees import inside, walk
from hpcwdl.transfer.urls import is_url, redact


class Parcel(NamedTuple):
    """One file or folder of an output, and the place that it goes to, if any."""

    source: str
    place: str | None
    output: TesOutput


def deliver_outputs(
    task: TesTask, stage: Stage, attempt: Attempt, run: RunFolder, copy_out: CopyOut | None
) -> None:
    """Nothing is sent unless every output is there."""
    parcels = outages.with_retries(
        lambda: [
            each for output in task.outputs for each in _parcels(output, stage, attempt.tmpdir, copy_out)
        ]
    )
    senders: dict[str, str] = {}
    for parcel in parcels:
        for target, file in (
            outages.with_retries(_files, parcel).items() if _is_unforeseen(parcel.output) else ()
        ):
            if senders.setdefault(target, file) != file:
                raise ShardError(ErrorType.OUTPUT, f"two outputs would be delivered to {redact(target)}")
            if task.shared_destinations:
                outages.with_retries(_claim, run, target, attempt.shard.key)
    delivered = attempt.outputs.setdefault("outputs", [])
    for source, place, output in parcels:
        if place:
            deliver(source, place, tags=output.tags, spent=source.startswith(f"{stage.work}/"))
        where = place or source
        delivered.append(redact(where) if is_url(where) else os.path.normpath(where))
        if not is_url(where):
            attempt.output_paths.append(delivered[-1])


def _is_unforeseen(output: TesOutput) -> bool:
    """Whether the names that it delivers could not be told at submission."""
    return is_pattern(output) or (output.type != "DIRECTORY" and (output.url or "").endswith("/"))


def _files(parcel: Parcel) -> dict[str, str]:
    """The source of each place."""
    if parcel.place is None:
        return {}
    if not outages.isdir(parcel.source):
        return {parcel.place: parcel.source}
    return {join(parcel.place, name): entry.path for name, entry in walk(parcel.source) if not entry.is_dir()}


def _parcels(output: TesOutput, stage: Stage, tmpdir: str, copy_out: CopyOut | None) -> Iterator[Parcel]:
    if is_pattern(output):
        yield from _matches(output, stage, copy_out)
        return
    source = output.source or stage.host_path(output.path)
    settle_links(stage, source, copy_out)
    if not was_written(source):
        if output.optional:
            return
        stray = output.source is None and os.path.exists(output.path)
        advice = (
            "; the host's own file of that name does not count, so spell the path out in the command" * stray
        )
        raise ShardError(ErrorType.OUTPUT, f"the output {output.path} is missing{advice}")
    is_folder = outages.isdir(source)
    if output.type and is_folder != (output.type == "DIRECTORY"):
        raise ShardError(ErrorType.OUTPUT, f"the output {output.path} is not a {output.type.lower()}")
    place = output.url
    if output.unzip and not is_folder:
        source = _extract(source, output.path, tmpdir)
    elif place and not is_folder and (output.file_name or place.endswith("/")):
        place = join(place, output.file_name or os.path.basename(output.path))
    yield Parcel(source, place, output)


def _matches(output: TesOutput, stage: Stage, copy_out: CopyOut | None) -> Iterator[Parcel]:
    stage.for_host()
    prefix = (output.path_prefix or "").rstrip("/")
    pattern = declared_path(output.path).lstrip("/")
    for match in sorted(outages.matched_twice(lambda: glob.glob(pattern, root_dir=stage.work), stage.work)):
        source = f"{stage.work}/{match}"
        settle_links(stage, source, copy_out)
        relative = f"/{match}".removeprefix(prefix) or os.path.basename(match)
        if climbs(relative):
            raise ShardError(ErrorType.OUTPUT, f"/{match} without its path_prefix would leave its folder")
        yield Parcel(source, output.url and join(output.url, relative), output)


def _extract(archive: str, shown: str, tmpdir: str) -> str:
    import tempfile
    import zipfile
    import zlib

    folder = tempfile.mkdtemp(dir=tmpdir)
    try:
        with zipfile.ZipFile(archive) as members:
            for member in members.infolist():
                if not member.is_dir():
                    path = inside(folder, member.filename, shown)
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    with members.open(member) as packed, open(path, "wb") as plain:
                        shutil.copyfileobj(packed, plain)
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise ShardError(ErrorType.OUTPUT, f"cannot unzip {shown}: {error}") from None
    return folder


def _claim(run: RunFolder, place: str, key: str) -> None:
    """Of the shards that turn out to deliver to one place, the first keeps it."""
    folder = f"{run.state}/delivered"
    claim = f"{folder}/{digest(os.fsencode(os.path.normpath(place)))}"
    outages.make_folders(folder)
    with suppress(FileExistsError):
        os.symlink(key, claim)
    if (owner := os.readlink(claim)) != key:
        raise ShardError(
            ErrorType.OUTPUT,
            f"{owner} also delivers to {redact(place)}; make the url or the file's name differ by index",
        )
