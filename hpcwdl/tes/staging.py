"""Staging: making the files and folders that a task declares, under the shard's work folder.

/data/in.bam is kept at WORK/data/in.bam. A container has it mounted at the declared path; for an executor
on the host, the declared path is rewritten. An input that is only read stays in place, behind a read-only
mount or a link.
"""

import os
import re
from collections import Counter
from contextlib import suppress

from hpcwdl.attempt import UNWRITTEN, Attempt, Mount
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.links import real_path
from hpcwdl.paths import ancestors, has_wildcard, is_within
from hpcwdl.staging.effects import CHANGES, Effect, Effects
from hpcwdl.staging.originals import Originals
from hpcwdl.staging.staged_files import MOST_STAGED, StagedFiles, copy_file, members, safe_name
from hpcwdl.store import outages
from hpcwdl.tes.input_copies import copy_input, is_small
from hpcwdl.tes.places import declared_path
from hpcwdl.tes.task import TesExecutor, TesInput, TesOutput, TesTask

_MOST_MOUNTED_INPUTS = 64  # beyond this they are links, whose targets need only a few binds
# A folder mounted over one of these would hide the image's programs, so files in them are mounted singly.
_SYSTEM_FOLDER = re.compile(r"|/(etc|opt|var|dev|proc|sys)|(/usr(/local)?)?(/(s?bin|lib|lib64|share))?")


class StagedPaths:
    """The declared paths of one run of a task's executors, and where each is on the host."""

    def __init__(self, task: TesTask, work: str, attempt: Attempt, effects: Effects) -> None:
        """`effects` says what the executors do to the declared paths."""
        self.work = work
        self._root = work  # the same, as commands on the host name it
        self._tmpdir = attempt.tmpdir
        self._mode = attempt.shard.staging
        self._effects = effects
        self._text = "\0".join(word for e in task.executors for word in (*e.command, *e.env.values()))
        self._has_commands = bool(task.executors)
        self._staged_files = StagedFiles(attempt.folder.path, True, self._mode, self._effect_on)
        self._unwatched: set[str] = set()  # inputs that others may well change
        self._destinations = [output.url for output in task.outputs if output.url]
        self._in_place: dict[str, str] = {}  # declared path -> the user's file or folder
        self._folders: set[str] = set()  # writable
        self._files: set[str] = set()  # our own, or to be written
        self._copies: dict[str, int] = {}  # of input files on the host, with their modification times
        self._linked: set[str] = set()
        self._pattern: re.Pattern[str] | None = None
        self._declare(task)

    def _declare(self, task: TesTask) -> None:
        """Note the volumes, streams and outputs, and make the folders that they need."""
        self._folders.update(map(declared_path, task.volumes))
        for executor in task.executors:
            streams = (executor.stdout, executor.stderr)
            self._files.update(declared_path(path) for path in streams if path and not is_device(path))
        for output in task.outputs:
            if output.source is None:
                path = declared_path(output.path)
                if is_pattern(output):
                    self._folders.add(next(folder for folder in ancestors(path) if not has_wildcard(folder)))
                else:
                    (self._folders if self._is_folder(output, task) else self._files).add(path)
        self._named = self._folders | self._files
        self._omit_folders_the_command_makes(task)
        self._folders.update(_ordinary_parents(self._files))
        for folder in self._folders:
            outages.make_folders(self.work + folder)

    def _omit_folders_the_command_makes(self, task: TesTask) -> None:
        """Do not make a folder of outputs that the command makes itself: treat it as a file to come."""
        for folder, effect in self._effects.by_path.items():
            inside = {
                path
                for path in self._folders | self._files
                if effect & Effect.MAKE and is_within(path, folder)
            }
            needed = [*task.volumes, *(entry.path for entry in task.inputs)] if inside else []
            needed += [path or "" for e in task.executors for path in (e.stdout, e.stderr, e.workdir)]
            if inside and not any(is_within(os.path.normpath(path), folder) for path in needed):
                self._folders -= inside
                self._files = self._files - inside | {folder}
                self._named.add(folder)

    def _is_folder(self, output: TesOutput, task: TesTask) -> bool:
        """Whether an output is a folder, to be made beforehand. TES lets `type` be left out."""
        if output.type or output.path in self._files:
            return output.type == "DIRECTORY"
        if output.path.endswith("/") or output.path in self._folders:
            return True
        inside = f"{output.path}/"
        return not _ordinary_parents({output.path}) and any(
            inside in text or text == output.path == executor.workdir
            for executor in task.executors
            for text in (*executor.command, executor.stdout or "", executor.workdir or "")
        )

    def add_inputs(self, inputs: list[TesInput], sources: list[str | None], on_host: bool) -> None:
        """Stage the inputs. `sources` has each one's path on the host, or None."""
        paths = [declared_path(entry.path) for entry in inputs]
        sources_at = Counter(path for path, _ in set(zip(paths, sources, strict=True)))
        self._named.update(path for path, source in zip(paths, sources, strict=True) if path != source)
        own: dict[str, tuple[TesInput, str | None]] = {}
        for entry, path, source in zip(inputs, paths, sources, strict=True):
            if entry.pattern and source:
                self._link_matches(path, source, entry.pattern)
                continue
            if sources_at[path] > 1 and source:  # then the path can only be a folder that holds them all
                path = f"{path}/{os.path.basename(source.rstrip('/'))}"
            earlier, earlier_source = own.get(path) or (entry, self._in_place.get(path, source))
            if (earlier_source, earlier.content) != (source, entry.content):
                raise ShardError(
                    ErrorType.INPUT, f"two inputs would be staged at {path}; give each its own path"
                )
            if source and entry.writable_up_to and not self._mode:
                entry.writable = is_small(source, entry.writable_up_to)
            if entry.read_only:
                self._unwatched.add(path)
            if source is None or entry.unzip or entry.writable or entry.script or path in self._files:
                own[path] = entry, source
            else:
                self._in_place[path] = source
        self._expand_mixed_folders(set(own))
        for path, (entry, source) in sorted(own.items()):
            self._write(path, entry, source, on_host)
        if self._mode != "in-place" and self._has_commands:
            is_few = len(self._in_place) <= MOST_STAGED
            for path in sorted(self._in_place):
                if self._unwatched.isdisjoint((path, *ancestors(path))):
                    (self._protect_on_host if on_host else self._protect_in_container)(path, is_few)

    def _protect_on_host(self, path: str, is_few: bool) -> None:
        """Give the shard its own version of an input where a plain link would let a change through."""
        source = self._in_place[path]
        changed = self._is_changed(path) or self._effects.directly_in(os.path.dirname(path)) & CHANGES
        is_large = outages.isdir(source) and members(source) is None
        if self._mode == "copy" or changed or (is_few and path != source and not is_large):
            outages.make_folders(os.path.dirname(self.work + path))
            self._staged_files.add(
                source, self.work + path, lambda inner: self._is_changed(inner[len(self.work) :])
            )
            self._mark_as_own(path)

    def _protect_in_container(self, path: str, is_few: bool) -> None:
        """Copy an input that the command changes, since a mount cannot be changed, moved or removed.

        Of a folder, only the changed part is copied.
        """
        source, target = self._in_place[path], self.work + path
        if self._mode == "link":
            return
        if self._effects.directly_in(os.path.dirname(path)) & CHANGES and path != source:
            self._add_parent(path)
        whole = self._mode == "copy" or self._effects.on(path) & CHANGES
        if outages.isdir(source) and self._is_changed(path) and not whole:
            self._expand_folder(path, set())
            for name in os.listdir(source):
                self._protect_in_container(f"{path}/{name}", is_few=False)
        elif outages.isdir(source) and whole:
            self._copies |= {copy: os.stat(copy).st_mtime_ns for copy in copy_input(source, target, None)}
            self._mark_as_own(path)
            self._add_parent(path)
        elif outages.isfile(source) and (
            whole
            or (
                is_few
                and self._in_writable_folder(path)
                and self._staged_files.takes_as_small([os.path.getsize(source)])
            )
        ):
            outages.make_folders(os.path.dirname(target))
            copy_file(source, target)
            self._copies[target] = os.stat(target).st_mtime_ns
            self._mark_as_own(path)
            self._add_parent(path)

    def _mark_as_own(self, path: str) -> None:
        del self._in_place[path]
        self._files.add(path)
        self._named.add(path)

    def _add_parent(self, path: str) -> None:
        for parent in _ordinary_parents({path}):
            self._folders.add(parent)
            outages.make_folders(self.work + parent)

    def _is_changed(self, path: str) -> bool:
        return bool((self._effects.on(path) | self._effects.below(path)) & CHANGES)

    def _effect_on(self, staged_path: str) -> Effect:
        return self._effects.on(staged_path[len(self.work) :])

    def _link_matches(self, path: str, folder: str, pattern: str) -> None:
        from fnmatch import filter as matching

        if not (names := matching(os.listdir(folder), pattern)):
            raise ShardError(ErrorType.INPUT, f"no file matches the input {path}/{pattern}")
        for name in names:
            self._in_place[f"{path}/{name}"] = f"{folder}/{name}"

    def _expand_mixed_folders(self, own: set[str]) -> None:
        """Where something else belongs inside an input folder, stage its entries one by one.

        So nothing is written to the user's folder.
        """
        written = self._files | own
        wanted = {folder for path in (*written, *self._in_place) for folder in ancestors(path)}
        wanted.update(self._folders, *map(ancestors, self._folders))
        for path in sorted(wanted):
            if path in self._in_place:
                self._expand_folder(path, written)

    def _expand_folder(self, path: str, written: set[str]) -> None:
        source = self._in_place.pop(path)
        self._folders.add(path)
        outages.make_folders(self.work + path)
        for name in os.listdir(source):
            if f"{path}/{name}" not in written:
                self._in_place.setdefault(f"{path}/{name}", f"{source}/{name}")

    def _write(self, path: str, entry: TesInput, source: str | None, on_host: bool) -> None:
        """Write an input's text, or copy its source, into the work folder."""
        if source is None and entry.content is None:
            return
        target = self.work + path
        outages.make_folders(os.path.dirname(target))
        self._files.add(path)
        if entry.writable and not on_host:
            self._add_parent(path)
        if source is not None and not entry.script:
            copies = list(copy_input(source, target, entry.unzip))
            if entry.writable or entry.unzip:
                self._copies |= {copy: os.stat(copy).st_mtime_ns for copy in copies}
            return
        if source is None:
            text = entry.content or ""
        else:
            with open(source, encoding="utf-8", errors="surrogateescape", newline="") as stream:
                text = stream.read()
        is_program = text.startswith("#!")
        with open(target, "w", encoding="utf-8", errors="surrogateescape", newline="") as stream:
            stream.write(self.rewrite(text) if on_host and (entry.script or is_program) else text)
        if is_program:
            os.chmod(target, os.stat(target).st_mode | 0o100)

    def host_path(self, path: str) -> str:
        path = declared_path(path)
        for above in (path, *ancestors(path)):
            if above in self._in_place:
                return self._in_place[above] + path[len(above) :]
        return self.work + path

    def is_input(self, path: str) -> bool:
        """Whether a link at this path is ours, and stands for an input."""
        return path in self._in_place or (
            outages.islink(self.work + path) and self._staged_files.is_untouched(self.work + path)
        )

    def is_unprotected(self, path: str) -> bool:
        """Whether the path is, or is in, an input of which the command has no copy."""
        return any(
            above in self._in_place or self.work + above in self._staged_files.exposed
            for above in (path, *ancestors(path))
        )

    def is_writable(self, path: str) -> bool:
        return path in self._files or self._in_writable_folder(path)

    def declared(self, path: str) -> str:
        """The declared path that `rewrite` turned into this one."""
        return path.removeprefix(self._root).removeprefix(self.work)

    def watch_originals(self, run_path: str, on_host: bool) -> Originals:
        """Watch the user's files that an executor on the host could change. A container cannot.

        An input folder that outputs are delivered into is left out, since other indexes write to it.
        """
        watched = [
            source
            for path, source in self._in_place.items()
            if on_host
            and self._unwatched.isdisjoint((path, *ancestors(path)))
            and not any(is_within(url, source) for url in self._destinations)
        ]
        named = [source for source in self._staged_files.files().values() if source in self._text]
        return Originals(
            [*watched, *self._staged_files.exposed.values(), *named],
            (),
            run_path,
            strict=not self._mode,
            hard_linked=self._staged_files.hard_linked,
        )

    def covers(self, path: str) -> bool:
        """Whether the path is in, or above, something declared."""
        known = (self._folders, self._files, self._in_place)
        return any(above in paths for above in (path, *ancestors(path)) for paths in known) or any(
            other.startswith(f"{path}/") for paths in known for other in paths
        )

    def add_folder(self, path: str) -> None:
        if self.host_path(path) == self.work + path:
            self._folders.add(path)
            outages.make_folders(self.work + path)

    def link_inputs(self) -> None:
        """Make a link in the work folder for each input that stays in place."""
        for path in self._in_place.keys() - self._linked:
            outages.make_folders(os.path.dirname(self.work + path))
            with suppress(FileExistsError):
                os.symlink(self._in_place[path], self.work + path)
            self._linked.add(path)

    def container_mounts(self) -> tuple[list[Mount], list[str]]:
        """The mounts for a container, and the sources that it must see at their own paths."""
        singly = dict(self._in_place)
        # A hard link cannot lead from one mount to another, so then all are links into the shard's folder.
        as_links = any(effect & Effect.LINK for effect in self._effects.by_path.values())
        if len(singly) > _MOST_MOUNTED_INPUTS or self._mode == "link":
            self.link_inputs()
            self._folders.update(_ordinary_parents(set(singly)))
            singly = {path: source for path, source in singly.items() if not self._in_writable_folder(path)}
        elif as_links:
            self.link_inputs()
            singly = {path: source for path, source in singly.items() if not self._in_writable_folder(path)}
        singly = {
            path: source
            for path, source in singly.items()
            if path != source or self._in_writable_folder(path)
        }
        mounts = [Mount(source, path) for path, source in singly.items()]
        for path in self._linked & singly.keys():
            self._linked.remove(path)
            with suppress(FileNotFoundError):
                os.unlink(self.work + path)
        for path in self._files | self._folders:
            if not self._in_writable_folder(path):
                mounts.append(Mount(self.work + path, path, writable=True, as_link=as_links))
        linked = [source for path, source in self._in_place.items() if path not in singly]
        return mounts, linked

    def has_only_streams_of(self, executor: TesExecutor) -> bool:
        """Whether nothing is declared but this executor's streams, which need no mounts."""
        streams = {executor.stdin, executor.stdout, executor.stderr}
        words = "\n".join([*executor.command, *executor.env.values(), executor.workdir or ""])
        declared = self._named | self._in_place.keys()
        return declared <= streams and not any(f"/{path.split('/')[1]}" in words for path in declared)

    def _in_writable_folder(self, path: str) -> bool:
        return not self._folders.isdisjoint(ancestors(path))

    def drop_copies(self, keep: list[str]) -> None:
        """Free the space of copied inputs that the task did not change."""
        self._staged_files.free_space()
        for path, modified in self._copies.items():
            with suppress(OSError):
                needed = any(is_within(path, output) for output in keep)
                if not needed and real_path(path) == path and os.stat(path).st_mtime_ns == modified:
                    os.unlink(path)

    def rewrite(self, text: str) -> str:
        """The text with each declared path as the host has it."""
        if "/" not in text or not self._named:
            return text
        if self._pattern is None:
            self._root = safe_name(self.work, f"{self._tmpdir}/.work")
            # A folder above a declared path counts too, unless the host has one of that name.
            above = {folder for path in self._named for folder in ancestors(path)}
            paths = self._named | {folder for folder in above if not outages.lexists(folder)}
            outermost = [path for path in paths if paths.isdisjoint(ancestors(path))]
            self._pattern = re.compile(
                rf"""(?:(?<![\w/.~*?}})\]])(?<![\w}})]["'])|(?<=file://)|(?<=\s-\w)|(?<=^-\w))"""
                rf"(?=(?:{'|'.join(map(re.escape, outermost))})(?![\w-]|\.\w))"
            )
        return self._pattern.sub(self._root, text)


def is_pattern(output: TesOutput) -> bool:
    return output.path_prefix is not None and has_wildcard(output.path)


def is_device(path: str) -> bool:
    return path in ("/dev/null", "/dev/stdout", "/dev/stderr")


def was_written(path: str) -> bool:
    """Whether the command made this output, as against the empty file that only served a mount."""
    status = outages.status(path)
    return status is not None and (status.st_size > 0 or status.st_mtime != UNWRITTEN)


def _ordinary_parents(paths: set[str]) -> set[str]:
    """The paths' parent folders, but for system folders such as /usr."""
    parents = {path.rpartition("/")[0] for path in paths}
    return {parent for parent in parents if not _SYSTEM_FOLDER.fullmatch(parent)}
