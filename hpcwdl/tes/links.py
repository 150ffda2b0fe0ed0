"""Making the links among a task's outputs mean on the host what they meant to its commands."""

import os
from collections.abc import Callable, Iterator

from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.paths import ancestors
from hpcwdl.store import outages
from hpcwdl.store.files import unique_name
from hpcwdl.tes.staging import Stage

CopyOut = Callable[[str, str], None]  # from a path in the task's container to one in its work folder


def settle_links(stage: Stage, source: str, copy_out: CopyOut | None) -> None:
    """A link to a declared path is pointed at its place on the host.

    After containers, one that leads anywhere else is replaced by a copy of what they see there: the host's
    file of that name is another, and may be private.
    """
    if not source.startswith(f"{stage.work}/"):
        return
    strays: dict[str, None] = {}
    pending, seen = [source], {source}
    while pending:
        for link in _links(stage, pending.pop()):
            target = _repointed(stage, link)
            if not (target.startswith(f"{stage.work}/") and outages.lexists(target)):
                strays[link] = None
            elif target not in seen:
                seen.add(target)
                pending.append(target)
    if copy_out:
        for link in strays:
            _replace_by_copy(stage, link, copy_out)


def _repointed(stage: Stage, link: str) -> str:
    """Where the link leads from now on."""
    written = os.readlink(link)
    target = os.path.normpath(os.path.join(os.path.dirname(link), written))
    staged = stage.work + target
    if written[0] == "/" and staged != link and stage.holds(target) and outages.lexists(staged):
        os.unlink(link)
        os.symlink(staged, link)
        return staged
    return target


def _links(stage: Stage, path: str) -> Iterator[str]:
    """The outermost links above, at or under a path, but for those that stand for inputs."""
    declared = path.removeprefix(stage.work)
    on_the_way = (stage.work + above for above in reversed([declared, *ancestors(declared)]))
    pending = [next(filter(outages.islink, on_the_way), path)]
    while pending:
        path = pending.pop()
        if stage.is_input(path.removeprefix(stage.work)):
            continue
        if outages.islink(path):
            stage.for_host()
            yield path
        elif outages.isdir(path):
            stage.for_host()
            with os.scandir(path) as entries:
                pending += [entry.path for entry in entries if not entry.is_file(follow_symlinks=False)]


def _replace_by_copy(stage: Stage, link: str, copy_out: CopyOut) -> None:
    declared, copy = link.removeprefix(stage.work), f"{stage.work}/.copy-{unique_name()}"
    copy_out(declared, copy)
    if not outages.exists(copy):
        raise ShardError(
            ErrorType.OUTPUT,
            f"{declared} is a link to {os.readlink(link)}, which did not outlast the command; copy the file",
        )
    os.unlink(link)
    os.rename(copy, link)
