"""Which URLs a workflow's values stand for. The path of a copy is known before it is fetched."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping

from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.json_values import texts_in
from hpcwdl.model import Json
from hpcwdl.store.companions import data_names
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.seen import SeenFiles
from hpcwdl.transfer.buckets import RunBuckets
from hpcwdl.transfer.urls import TransferError, is_remote
from hpcwdl.wdl.language.conversion import converter
from hpcwdl.wdl.language.types import Type, paths_in


def urls_in(value: Json, wdl_type: Type) -> list[str]:
    return list(filter(is_remote, paths_in(value, wdl_type)))


class UrlInputs:
    """The URLs of one plan.

    An input that is given for the whole run has the path of its copy for its value, so it may turn up in a
    string or in a written file. `given` has the URL behind each such path.
    """

    def __init__(self, run: RunFolder, seen: SeenFiles, given: Mapping[str, str] | None = None) -> None:
        self._run, self._seen, self._given = run, seen, given or {}
        self._buckets = RunBuckets(run)
        self.may_be_in_text = bool(given)
        self._lengths = sorted(set(map(len, self._given)), reverse=True)
        self._mention = re.compile(re.escape(f"{run.downloads}/"))
        self._indexes: dict[str, list[str]] = {}  # a command finds these beside their data
        for path, url in self._given.items():
            folder, name = os.path.split(path)
            stems = [name[: dot.start()] for dot in re.finditer(r"\.", name)]
            for data in {*stems, *data_names(name)}:
                self._indexes.setdefault(f"{folder}/{data}", []).append(url)

    def may_name_one(self, text: str) -> bool:
        return "://" in text or (self.may_be_in_text and self._run.downloads in text)

    def is_copy(self, path: str) -> bool:
        return path in self._given

    def copy_of(self, url: str) -> str:
        from hpcwdl.transfer.fetch import copy_of

        try:
            return copy_of(url, self._run.downloads, None)
        except TransferError as error:
            raise ShardError(ErrorType.INPUT, str(error)) from None

    def localise(self, value: Json, wdl_type: Type) -> tuple[Json, list[str]]:
        """The value with the paths of copies in place of its URLs, and all the URLs that it depends on."""
        places = {url: self._buckets.mapped(url) for url in urls_in(value, wdl_type)}
        urls = list(filter(is_remote, places.values()))
        copies = {
            url: self.copy_of(at) if is_remote(at) else os.path.normpath(at) for url, at in places.items()
        }
        for path in self.paths_in(texts_in(value)) if self._given else ():
            urls += [self._given[path], *self._indexes.get(path, ())]
        if copies:
            value = converter(wdl_type, lambda path, _: copies.get(path, path))(value)
        return value, list(dict.fromkeys(urls))

    def paths_in(self, texts: Iterable[str]) -> Iterator[str]:
        """The paths of `given` that the texts mention."""
        for text in texts:
            for start in (found.start() for found in self._mention.finditer(text)):
                pieces = (text[start : start + length] for length in self._lengths)
                if path := next(filter(self._given.__contains__, pieces), None):
                    yield path

    def require(self, urls: Iterable[str]) -> None:
        """Raises NotFetched until their copies are there, and ShardError if one never will be."""
        self._seen.require({(url, None): self.copy_of(url) for url in urls})

    def require_mentioned(self, text: str) -> None:
        if self._given:
            self._seen.require({(self._given[path], None): path for path in self.paths_in([text])})
