"""Takes over an earlier run's finished shards, as hard links, so that neither run needs the other."""

import os
import shutil
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from hpcwdl.attempt import Runner
from hpcwdl.engine.context import Context
from hpcwdl.model import Json
from hpcwdl.node.worker import load_runner
from hpcwdl.store import ledger
from hpcwdl.store.files import Damaged, read_bytes
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import Ticket
from hpcwdl.store.stamps import stamp_files, stamp_images

# An output this small may be a list of paths, which would tie the new run to the old folder.
_SEARCHED_BYTES = 1 << 20


class _Miss(Exception):
    pass


class Reuse:
    def __init__(self, context: Context) -> None:
        assert context.info.reuse
        self._run, self._old = context.run, RunFolder(context.info.reuse)
        self._runners: dict[str, Runner] = {}
        self._finished: dict[str, tuple[str, Finished]] = {}
        with suppress(OSError, Damaged):
            history = History(self._old)
            self._finished = {event.key: (event.folder, event.finished) for event in history.reused}
            for attempt in history.attempts():
                if attempt.succeeded and attempt.finished:
                    self._finished[attempt.ticket.shard.key] = (attempt.ticket.folder, attempt.finished)
        self._keys: dict[bytes, list[str]] = {}
        for key, (_, finished) in reversed(self._finished.items()):
            self._keys.setdefault(_flat(finished.fingerprint), []).append(key)
        self._taken: set[str] = set()

    def take(self, ticket: Ticket) -> ledger.Reused | None:
        shard = ticket.shard
        try:
            key = self._match(ticket)
            finished = self._take_over(*self._finished[key], ticket.folder)
        except (_Miss, OSError) as miss:
            with open(self._run.reuse_log, "a", encoding="utf-8") as log:
                log.write(f"{shard.key} runs again: {miss}\n")
            return None
        self._taken.add(key)
        return ledger.Reused(shard.key, shard.call, ticket.digest, ticket.folder, finished)

    def _match(self, ticket: Ticket) -> str:
        """The old shard of its key, or else one that moved; each only once, as they may be replicates."""
        shard = ticket.shard
        if shard.kind not in self._runners:
            self._runners[shard.kind] = load_runner(self._run, shard.kind)
        own = self._runners[shard.kind].fingerprint(shard)
        if not own:
            raise _Miss("it is of a kind that is never reused")
        own = {**own, "image": stamp_images(ticket.images)}
        old = self._finished[shard.key][1].fingerprint if shard.key in self._finished else None
        if old == own and shard.key not in self._taken:
            return shard.key
        moved = self._keys.get(_flat(own), [])
        while moved:
            if (key := moved.pop()) not in self._taken:
                return key
        if old is None or old == own:
            raise _Miss("the earlier run did not finish it")
        raise _Miss("changed: " + ", ".join(sorted(k for k in own | old if own.get(k) != old.get(k))))

    def _take_over(self, old_name: str, finished: Finished, name: str) -> Finished:
        source, target = self._old.shard(old_name).path, self._run.shard(name).path
        if stamp_files(source, finished.output_paths) != finished.output_stamp:
            raise _Miss("its outputs were changed or removed")
        moved: dict[str, str] = {}
        for path in finished.output_paths:
            old_path = os.path.join(source, path)
            self._refuse_if_tied(old_path)
            if not os.path.isabs(path):
                moved[old_path] = f"{target}/{path}"
            elif self._is_old(path):
                moved[path] = self._run.reused + path.removeprefix(self._old.path)
        outputs = _rewrite(finished.outputs, moved)
        if msgspec.json.encode(f"{self._old.path}/")[1:-1] in msgspec.json.encode(outputs):
            raise _Miss("an output names the earlier run's folder")
        try:
            self._link(source, target)
            for path in filter(moved.__contains__, finished.output_paths):
                self._link(path, moved[path])
        except OSError:
            shutil.rmtree(target, ignore_errors=True)
            raise
        paths = [moved.get(path, path) for path in finished.output_paths]
        return replace(finished, outputs=outputs, output_paths=paths, output_stamp=stamp_files(target, paths))

    def _is_old(self, path: str) -> bool:
        return path.startswith(f"{self._old.path}/")

    def _refuse_if_tied(self, path: str) -> None:
        small = os.path.isfile(path) and os.path.getsize(path) <= _SEARCHED_BYTES
        if small and os.fsencode(f"{self._old.path}/") in read_bytes(path):
            raise _Miss(f"{os.path.basename(path)} names the earlier run's folder")

    def _link(self, source: str, target: str, within: tuple[str, ...] = ()) -> None:
        """A symbolic link into the old run becomes what it points to."""
        os.makedirs(os.path.dirname(target), exist_ok=True)
        real = os.path.realpath(source) if os.path.islink(source) else source
        if os.path.isdir(real) and self._is_old(real) and real not in within:
            os.makedirs(target, exist_ok=True)
            for name in os.listdir(real):
                self._link(f"{real}/{name}", f"{target}/{name}", (*within, real))
        elif os.path.lexists(target):
            pass
        elif not self._is_old(real):
            os.symlink(real, target)
        elif os.path.isfile(real):
            try:
                os.link(real, target)
            except OSError:
                shutil.copy2(real, target)


def _flat(fingerprint: dict[str, str]) -> bytes:
    return msgspec.json.encode(fingerprint, order="sorted")


def _rewrite(value: Json, moved: dict[str, str]) -> Json:
    if isinstance(value, str):
        return moved.get(value, value)
    if isinstance(value, list):
        return [_rewrite(item, moved) for item in value]
    if isinstance(value, dict):
        return {moved.get(key, key): _rewrite(item, moved) for key, item in value.items()}
    return value
