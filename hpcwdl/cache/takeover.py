"""Giving a run the folder of another run's shard, so that neither run needs the other afterwards."""

import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from hpcwdl.cache import mentions
from hpcwdl.cache.run_results import OutputCondition, RunResults, is_elsewhere
from hpcwdl.json_values import map_texts
from hpcwdl.model import Json
from hpcwdl.store import ledger
from hpcwdl.store.files import unique_name, write_atomically
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.queue import AttemptSpec
from hpcwdl.store.stamps import entries, stamp
from hpcwdl.store.values import load_value


class NotReusable(Exception):
    """A shard has to run. The message says why."""


class Takeover:
    """Takes one result over. `taken` gives the new run's folder for each execution that it has already."""

    def __init__(
        self,
        source: RunResults,
        old: ledger.Result,
        run: RunFolder,
        spec: AttemptSpec,
        taken: Mapping[str, str],
    ) -> None:
        self._run_paths = source.fingerprinter.run_paths
        self._source, self._old, self._run, self._spec, self._taken = source, old, run, spec, taken
        self._from = source.run.shard(old.spec.folder).path
        self._to = run.shard(spec.folder).path
        self._contents: dict[str, bytes] = {}  # of the files that are rewritten, by their real old paths
        # The real paths of files that are left out, because they list files and cannot be rewritten.
        self._lists: set[str] = set()
        self._copied = self._run_paths.is_moved  # if so, times may differ from the recorded ones
        self._as_symlinks = False
        self._paired: dict[str, str] | None = None

    def carry_out(
        self, condition: OutputCondition, outdated_checksums: Set[str], *, is_dry_run: bool
    ) -> tuple[ledger.Reused, str]:
        """Gives the ledger record, and a draft of the folder to move into place. Raises NotReusable."""
        finished, self._as_symlinks = self._old.finished, is_dry_run
        own = [place for place in finished.output_stamps if not is_elsewhere(place)]
        present = [place for place in own if place not in condition.gone]
        unusable, tied, checksums = self._examine_outputs(present, outdated_checksums)
        tied += finished.tied
        finished = replace(
            finished,
            outputs=self._relocated(finished.outputs),
            output_paths=self._relocated(finished.output_paths),
            output_stamps={self._relocated(place): found for place, found in finished.output_stamps.items()},
            tied=tied,
            format_1_fingerprint={},
        )
        os.makedirs(os.path.dirname(self._to), exist_ok=True)
        draft = f"{os.path.dirname(self._to)}/.draft-{unique_name()}"
        try:
            self._copy_folder(self._from, draft, (self._from,))
            write_atomically(ShardFolder(draft).origin, self._source.execution(self._old).encode() + b"\n")
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        for place in present:
            path = f"{draft}/{place}"
            if place not in unusable and (self._contents or self._copied or os.path.isdir(path)):
                before = finished.output_stamps[place]
                now = stamp(path, f"{self._run.path}/") or before
                rewritten = self._contents and any(real in self._contents for real in self._files_of(place))
                finished.output_stamps[place] = now if rewritten else replace(now, whole=before.whole)
        missing = [*condition.gone, *condition.incomplete, *unusable, *tied]
        gone = {f"{self._to}/{place}": finished.output_stamps[place].size for place in missing}
        origin = self._source.execution(self._old)
        result = replace(self._old, spec=self._spec, finished=finished, origin=origin, reused=True)
        return ledger.Reused(result, gone, checksums), draft

    def _examine_outputs(
        self, places: list[str], outdated: Set[str]
    ) -> tuple[list[str], list[str], list[str]]:
        """Decide what becomes of the outputs that name the earlier run's files.

        Gives the outputs that count as gone, those that still name that run (`Finished.tied`), and the
        checksums of the files that are rewritten.
        """
        unusable, tied, checksums = [], [], []
        quoted = set(mentions.CHECKSUM.findall(msgspec.json.encode(self._old.finished.outputs).decode()))
        # Files that the task's expressions wrote may be listed by an output.
        for place in [*places, "written"]:
            for path in self._files_of(place):
                start = mentions.read_start(path)
                if (
                    start.is_plain
                    and (outdated or len(places) > 1)
                    and len(start.text) < mentions.SEARCHED_BYTES
                ):
                    quoted.update(mentions.CHECKSUM.findall(start.text))
                if not (lines := mentions.lines_with_run_paths(self._run_paths, path, start)):
                    continue
                if start.is_plain and (new := self._rewritten(path)) is not None:
                    self._contents[path] = new
                    checksums += mentions.checksums(path)
                elif place != "written" and mentions.listed_paths(self._run_paths, lines):
                    self._lists.add(path)
                    unusable.append(place)
                elif place != "written":
                    tied.append(place)
        if not (quoted.isdisjoint(checksums) and quoted.isdisjoint(outdated)):
            raise NotReusable("an output has the checksum of a file that named the earlier run's folder")
        return unusable, tied, checksums

    def _files_of(self, place: str) -> Iterator[str]:
        """The real paths of an output's files, as far as they lie in the earlier run."""
        path = (
            self._run_paths.real(f"{self._from}/{place}")
            if self._run_paths.is_moved
            else f"{self._from}/{place}"
        )
        paths = (each for _, each, _ in entries(path, f"{self._from}/")) if os.path.isdir(path) else [path]
        return (
            real
            for real in map(self._run_paths.real, paths)
            if self._run_paths.is_own(real) and os.path.isfile(real) and os.access(real, os.R_OK)
        )

    def _rewritten(self, path: str) -> bytes | None:
        return mentions.rewritten(self._run_paths, path, self._run.path, self._relocate)

    def _relocate(self, found: re.Match[str]) -> str | None:
        """The new run's counterpart of a path in the earlier run, from the run's folder on. None if none."""
        if found["shard"] == self._old.spec.folder:
            return f"/calls/{self._spec.folder}"
        if found["shard"]:
            folder = self._taken.get(self._run_paths.execution(found["shard"]))
            return folder and f"/calls/{folder}"
        if self._paired is None:
            self._paired = self._pair_inputs()
        alike = found["part"] and os.path.exists(self._run.path + found["part"])
        return self._paired.get(found["part"]) or (found["part"] if alike else None)

    def _pair_inputs(self) -> dict[str, str]:
        """Pair the two shards' written files and downloads. Their inputs are equal, so the order is too."""

        def text(run: RunFolder, spec: AttemptSpec) -> str:
            names = sorted(spec.shard.inputs.keys() & self._old.spec.shard.inputs.keys())
            return msgspec.json.encode([load_value(run, spec.shard.inputs[name]) for name in names]).decode()

        new_text = text(self._run, self._spec).replace(self._run.path, self._source.run.path)
        old, new = (
            [found["part"] for found in self._run_paths.mention.finditer(each) if found["part"]]
            for each in (text(self._source.run, self._old.spec), new_text)
        )
        return dict(zip(old, new, strict=True)) if len(old) == len(new) else {}

    def _relocated(self, value: Json) -> Json:
        return map_texts(value, self._relocated_text, keys=True)

    def _relocated_text(self, value: str) -> str:
        if (new := mentions.relocated(self._run_paths, value, self._run.path, self._relocate)) is None:
            raise NotReusable(
                "an output's value is a path in the earlier run that this one has no counterpart of"
            )
        return new

    def _copy_folder(self, source: str, target: str, within: tuple[str, ...]) -> None:
        os.mkdir(target)
        with os.scandir(source) as listing:
            for entry in listing:
                if source != self._from or entry.name not in ("origin", "error.json"):
                    self._copy(entry.path, f"{target}/{entry.name}", within)
        # A shard that has secrets has a private folder. The run's owner must be able to clean it.
        mode = stat.S_IMODE(os.stat(source).st_mode) | stat.S_IRWXU
        if ~mode & 0o077 & (own := os.stat(target).st_mode):
            os.chmod(target, stat.S_IMODE(own) & (mode | ~0o777))

    def _copy(self, source: str, target: str, within: tuple[str, ...]) -> None:
        mode, owner = (status := os.lstat(source)).st_mode, status.st_uid
        if stat.S_ISLNK(mode):
            self._copy_link(source, target, within)
        elif stat.S_ISDIR(mode):
            self._copy_folder(source, target, (*within, source))
        elif source in self._contents:
            write_atomically(target, self._contents[source], stat.S_IMODE(mode))
        elif stat.S_ISREG(mode) and source not in self._lists and not self._is_private_log(source):
            # Another user could change a file under a link, and we could not protect it from our commands.
            if self._as_symlinks or owner == os.geteuid():
                with suppress(OSError):
                    return (os.symlink if self._as_symlinks else os.link)(source, target)
            shutil.copy2(source, target)
            self._copied = True
        return None

    def _is_private_log(self, path: str) -> bool:
        """Whether this is a command or log that we may not read, since it holds another user's secret."""
        place = path.removeprefix(f"{self._from}/")
        is_record = "/" not in place or place.startswith("written/")
        return is_record and place not in self._old.finished.output_stamps and not os.access(path, os.R_OK)

    def _copy_link(self, source: str, target: str, within: tuple[str, ...]) -> None:
        """Point a link into the earlier run at this run's counterpart, or else replace it by its target."""
        written = self._run_paths.here(os.readlink(source))
        leads_to = os.path.normpath(os.path.join(os.path.dirname(source), written))
        if source.startswith(f"{self._from}/") and f"{leads_to}/".startswith(f"{self._from}/"):
            stays = not written.startswith("/") and os.path.basename(self._from) not in written.split("/")
            os.symlink(written if stays else os.path.relpath(leads_to, os.path.dirname(source)), target)
            return
        real = self._run_paths.real(source)
        if not self._run_paths.is_own(leads_to):
            new = None if self._run_paths.is_own(real) else leads_to if written.startswith("/") else real
        else:
            new = mentions.relocated(self._run_paths, leads_to, self._run.path, self._relocate)
        if new and real not in self._contents:
            os.symlink(new, target)
        elif not self._run_paths.is_own(real):
            os.symlink(real, target)
        elif not any(f"{folder}/".startswith(f"{real}/") for folder in within):
            with suppress(FileNotFoundError):
                self._copy(real, target, within)
