"""Delivering a task's outputs to their URLs, once the links among them have been resolved."""

import glob
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from hpcwdl.attempt import Attempt
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.paths import ancestors
from hpcwdl.store import outages
from hpcwdl.store.files import unique_name
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import digest
from hpcwdl.tes.places import declared_path, has_parent_step, join
from hpcwdl.tes.staging import StagedPaths, is_pattern, was_written
from hpcwdl.tes.task import TesOutput, TesTask
from hpcwdl.transfer.deliver import deliver
from hpcwdl.transfer.trees import inside, walk
from hpcwdl.transfer.urls import is_url, redact

CopyOut = Callable[[str, str], None]  # from a path in the task's container to one in its work folder


class Deliverable(NamedTuple):
    """One file or folder of an output, and the place that it goes to, if any."""

    source: str
    place: str | None
    output: TesOutput


def deliver_outputs(
    task: TesTask, stage: StagedPaths, attempt: Attempt, run: RunFolder, copy_out: CopyOut | None
) -> None:
    """Deliver the outputs and record where they went. Nothing is sent unless every output is there."""
    deliverables = outages.with_retries(
        lambda: [
            each for output in task.outputs for each in _deliverables(output, stage, attempt.tmpdir, copy_out)
        ]
    )
    sources: dict[str, str] = {}
    for deliverable in deliverables:
        for target, file in (
            outages.with_retries(_files, deliverable).items()
            if _has_unchecked_names(deliverable.output)
            else ()
        ):
            if sources.setdefault(target, file) != file:
                raise ShardError(ErrorType.OUTPUT, f"two outputs would be delivered to {redact(target)}")
            if task.shared_destinations:
                outages.with_retries(_claim_destination, run, target, attempt.shard.key)
    delivered = attempt.outputs.setdefault("outputs", [])
    for source, place, output in deliverables:
        if place:
            deliver(source, place, tags=output.tags, spent=source.startswith(f"{stage.work}/"))
        where = place or source
        delivered.append(redact(where) if is_url(where) else os.path.normpath(where))
        if not is_url(where):
            attempt.output_paths.append(delivered[-1])


def _has_unchecked_names(output: TesOutput) -> bool:
    """Whether the names that an output delivers were unknown at submission, and so may clash."""
    return is_pattern(output) or (output.type != "DIRECTORY" and (output.url or "").endswith("/"))


def _files(deliverable: Deliverable) -> dict[str, str]:
    """The source of each file, by its destination."""
    if deliverable.place is None:
        return {}
    if not outages.isdir(deliverable.source):
        return {deliverable.place: deliverable.source}
    return {
        join(deliverable.place, name): entry.path
        for name, entry in walk(deliverable.source)
        if not entry.is_dir()
    }


def _deliverables(
    output: TesOutput, stage: StagedPaths, tmpdir: str, copy_out: CopyOut | None
) -> Iterator[Deliverable]:
    if is_pattern(output):
        yield from _matches(output, stage, copy_out)
        return
    source = output.source or stage.host_path(output.path)
    resolve_output_links(stage, source, copy_out)
    if not was_written(source):
        if output.optional:
            return
        on_host = output.source is None and os.path.exists(output.path)
        advice = (
            "; the host's own file of that name does not count, so spell the path out in the command"
            * on_host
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
    yield Deliverable(source, place, output)


def _matches(output: TesOutput, stage: StagedPaths, copy_out: CopyOut | None) -> Iterator[Deliverable]:
    stage.link_inputs()
    prefix = (output.path_prefix or "").rstrip("/")
    pattern = declared_path(output.path).lstrip("/")
    for match in sorted(outages.matched_twice(lambda: glob.glob(pattern, root_dir=stage.work), stage.work)):
        source = f"{stage.work}/{match}"
        resolve_output_links(stage, source, copy_out)
        relative = f"/{match}".removeprefix(prefix) or os.path.basename(match)
        if has_parent_step(relative):
            raise ShardError(ErrorType.OUTPUT, f"/{match} without its path_prefix would leave its folder")
        yield Deliverable(source, output.url and join(output.url, relative), output)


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


def _claim_destination(run: RunFolder, place: str, key: str) -> None:
    """Reserve a destination for this shard. Raises ShardError if another shard has done so first."""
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


def resolve_output_links(stage: StagedPaths, source: str, copy_out: CopyOut | None) -> None:
    """Make the links in an output lead, on the host, to what they led to for the commands.

    A link to a declared path is pointed at that path's place on the host. After containers, any other link is
    replaced by a copy of what the container has there, since the host's file of that name is a different one
    and may be private.
    """
    if not source.startswith(f"{stage.work}/"):
        return
    outward: dict[str, None] = {}
    pending, seen = [source], {source}
    while pending:
        for link in _outermost_links(stage, pending.pop()):
            target = _repoint_link(stage, link)
            if not (target.startswith(f"{stage.work}/") and outages.lexists(target)):
                outward[link] = None
            elif target not in seen:
                seen.add(target)
                pending.append(target)
    if copy_out:
        for link in outward:
            _replace_by_copy(stage, link, copy_out)


def _repoint_link(stage: StagedPaths, link: str) -> str:
    """Point a link to a declared path at its place on the host. Returns where the link now leads."""
    written = os.readlink(link)
    target = os.path.normpath(os.path.join(os.path.dirname(link), written))
    staged = stage.work + target
    if written[0] == "/" and staged != link and stage.covers(target) and outages.lexists(staged):
        os.unlink(link)
        os.symlink(staged, link)
        return staged
    return target


def _outermost_links(stage: StagedPaths, path: str) -> Iterator[str]:
    """The outermost links above, at or under a path, but for those that stand for inputs."""
    declared = path.removeprefix(stage.work)
    on_the_way = (stage.work + above for above in reversed([declared, *ancestors(declared)]))
    pending = [next(filter(outages.islink, on_the_way), path)]
    while pending:
        path = pending.pop()
        if stage.is_input(path.removeprefix(stage.work)):
            continue
        if outages.islink(path):
            stage.link_inputs()
            yield path
        elif outages.isdir(path):
            stage.link_inputs()
            with os.scandir(path) as entries:
                pending += [entry.path for entry in entries if not entry.is_file(follow_symlinks=False)]


def _replace_by_copy(stage: StagedPaths, link: str, copy_out: CopyOut) -> None:
    declared, copy = link.removeprefix(stage.work), f"{stage.work}/.copy-{unique_name()}"
    copy_out(declared, copy)
    if not outages.exists(copy):
        raise ShardError(
            ErrorType.OUTPUT,
            f"{declared} is a link to {os.readlink(link)}, which is gone after the command; copy the file",
        )
    os.unlink(link)
    os.rename(copy, link)
