"""Recognising a run's own paths, and giving them names that mean the same in every run.

An execution is one attempt that succeeded, named by its run's token and its folder there. A reused shard
keeps that name. A file that a shard made is known by its execution and its path in the shard's folder.
"""

import json
import os
import re
from contextlib import suppress
from functools import lru_cache

from hpcwdl.json_values import texts_in
from hpcwdl.links import link_text, real_path, resolve
from hpcwdl.store.files import read_bytes
from hpcwdl.store.folder import SHARD_NAME, RunFolder
from hpcwdl.store.info import RunInfo
from hpcwdl.store.values import digest

# What may follow the run's path: a shard's folder, a file that the workflow wrote, or a folder of downloads.
_PARTS = (
    rf"(?P<part>/calls/(?P<shard>{SHARD_NAME})|/written/(?P<written>[0-9a-f]+\.[a-z]+)"
    r"|/downloads/(?P<download>[\w-]+)|(?![\w.-]))"
)
_WORDS = re.compile(r"""(?<![^\s=,:;"'(\[])/[^\s,:;"')\]]+""")
_STAGING_FOLDER = re.compile(r"job-\d+")


def spellings(path: str) -> list[str]:
    """A path as it appears in plain text and in JSON."""
    return [path, json.dumps(path, ensure_ascii=False)[1:-1], json.dumps(path)[1:-1]]


class RunPaths:
    """Recognises and names the paths of one run."""

    def __init__(self, run: RunFolder, info: RunInfo) -> None:
        self.run = run
        self._info = info
        # A run that was moved has its files here, and its former path in its records, links and lists.
        self.roots = sorted({run.path, info.folder}, key=len, reverse=True)
        self._own = tuple(f"{root}/" for root in self.roots)
        self.root_spellings = [spelling for root in self.roots for spelling in spellings(root)]
        # Matches a path of the run in any text.
        self.mention = re.compile(
            f"(?P<run>{'|'.join(map(re.escape, self.root_spellings))}){_PARTS}", re.ASCII
        )
        self.execution = lru_cache(4096)(self._execution)
        self.written = lru_cache(16)(self._written)

    def shard_of(self, path: str) -> str | None:
        """The name of the shard's folder that holds a path."""
        found = self.mention.match(path)
        return found["shard"] if found else None

    def staging_folder_of(self, path: str) -> str | None:
        """The folder of a Tibanna job's staged inputs that holds a path, if any does."""
        found = self.mention.match(path)
        return found[0] if found and _STAGING_FOLDER.fullmatch(found["download"] or "") else None

    def is_own(self, path: str) -> bool:
        return path.startswith(self._own)

    @property
    def is_moved(self) -> bool:
        return len(self.roots) > 1

    def here(self, path: str) -> str:
        """Where a path of the run is now."""
        root = next((root for root in self._own if path.startswith(root)), None)
        return f"{self.run.path}/{path.removeprefix(root)}" if root else path

    def real(self, path: str) -> str:
        """As `realpath`, but a link to the run's former place leads to its present one."""
        if not self.is_moved:
            return real_path(path)
        return resolve(path, lambda entry: (text := link_text(entry)) and self.here(text))

    def portable(self, text: str) -> str:
        """The text with each path of this run replaced by a name that does not depend on the run's folder."""
        return self.mention.sub(self._portable_name, text)

    def named_in_written(self, text: str) -> list[str]:
        """The paths listed in the files from `write_lines` and the like that a text names, recursively."""
        files = dict.fromkeys(found["written"] for found in self.mention.finditer(text) if found["written"])
        return [path for name in files for path in self.written(name)[1]]

    def _execution(self, folder: str) -> str:
        if self._info.reuse:
            with suppress(FileNotFoundError):
                return read_bytes(self.run.shard(folder).origin).decode().strip()
        return self._info.execution(folder)

    def _portable_name(self, found: re.Match[str]) -> str:
        if found["shard"]:
            return f"<made by {self.execution(found['shard'])}>"
        if found["written"]:
            return f"<written {self.written(found['written'])[0]}>"
        if found["download"]:
            # A Tibanna job's folder has its number, which changes when an earlier job is dropped.
            name = "of a job" if _STAGING_FOLDER.fullmatch(found["download"]) else found["download"]
            return f"<download {name}>"
        return found[0]

    def _written(self, name: str) -> tuple[str, list[str]]:
        """For a file that the workflow wrote: the digest of its portable text, and the paths in it."""
        try:
            text = os.fsdecode(read_bytes(f"{self.run.written}/{name}"))
        except FileNotFoundError:
            return name, []
        fields = texts_in(json.loads(text)) if name.endswith(".json") else re.split(r"[\t\n]", text)
        paths = [field for field in fields if field.startswith("/")]
        paths += [word for field in fields if "/" in field for word in _WORDS.findall(field)]
        paths = list(dict.fromkeys([*paths, *self.named_in_written(text)]))
        return digest(os.fsencode(self.portable(text))), paths
