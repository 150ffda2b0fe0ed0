"""What a task's executors do to its declared paths, from their text and from refused writes."""

import os
from collections.abc import Iterator, Sequence

from hpcwdl.paths import ancestors, is_within
from hpcwdl.staging.effects import Effect, Effects
from hpcwdl.staging.prediction import predict_effects
from hpcwdl.staging.restarts import EXISTS, READ_ONLY, REFUSED, LearntEffects, LogSearch, words_in
from hpcwdl.staging.staged_files import members, small_text
from hpcwdl.tes.places import declared_path
from hpcwdl.tes.staging import StagedPaths
from hpcwdl.tes.task import TesTask

_ELSEWHERE = "/hpcwdl/work"  # stands for a working folder that is none of the declared ones
_HARD_LINKS = "hard links"


class ExecutorEffects:
    """Works out what a task's executors do to each of its declared paths.

    The paths differ from index to index, so a learnt effect's key has the position of an input or output:
    "input 2/a/b" is a file in the third input, and "output 0/.." the folder of the first output.
    """

    def __init__(self, task: TesTask, sources: Sequence[str | None], learnt: LearntEffects) -> None:
        self._task = task
        self._learnt = learnt
        self._inputs = [declared_path(entry.path) for entry in task.inputs]
        self._sources = dict(zip(self._inputs, sources, strict=True))
        self._paths = {f"input {number}": path for number, path in enumerate(self._inputs)}
        self._paths |= {
            f"output {number}": declared_path(output.path)
            for number, output in enumerate(task.outputs)
            if output.source is None
        }
        self._paths[_HARD_LINKS] = _ELSEWHERE

    def effects(self) -> Effects:
        effects = Effects()
        for executor in self._task.executors if len(self._paths) > 1 else ():
            found = predict_effects(
                executor.command, executor.env, executor.workdir or _ELSEWHERE, self._text_of
            )
            for path, effect in found.by_path.items():
                # A folder at the top cannot always be left out, so that takes a try that has failed.
                effects.add(path, effect & ~Effect.MAKE if path.count("/") == 1 else effect)
        for key, effect in self._learnt.items() if len(self._paths) > 1 and self._task.executors else ():
            name, _, rest = key.partition("/")
            if name in self._paths:
                effects.add(os.path.normpath(f"{self._paths[name]}/{rest}"), effect)
        return effects

    def refusals(
        self, stage: StagedPaths, logs: LogSearch, wanted: Sequence[str], failed: bool
    ) -> dict[str, Effect]:
        """The effects that refused writes show, by key. `wanted` has originals that were nearly written."""
        needed = [each for path in wanted for each in self._of_original(path)]
        for line in logs.lines(REFUSED):
            named = [each for word in words_in(line) for each in self._of_word(stage, word)]
            if "cross-device" in line.lower():
                needed.append((_HARD_LINKS, Effect.LINK))
            if not named and READ_ONLY.search(line) and "/" not in line:
                named = [self._refused_change(path) for path in self._inputs if stage.is_unprotected(path)]
            needed += named
        for line in logs.lines(EXISTS):
            needed += self._of_existing_folder(stage, line, failed)
        return dict(needed)

    def _text_of(self, path: str) -> str | None:
        if path not in self._sources:
            return None
        source = self._sources[path]
        return small_text(source) if source else self._task.inputs[self._inputs.index(path)].content

    def _refused_change(self, path: str) -> tuple[str, Effect]:
        """The key and the effect for a refused change to an input, or to a path in one."""
        top = next(above for above in (path, *ancestors(path)) if above in self._sources)
        key, original = f"input {self._inputs.index(top)}{path[len(top) :]}", self._original(top, path)
        if os.path.isdir(original):
            return f"{key}/*", Effect.MOVE
        return key, Effect.EDIT if os.path.exists(original) else Effect.MOVE

    def _original(self, top: str, path: str) -> str:
        return f"{self._sources[top]}{path[len(top) :]}"

    def _of_original(self, original: str) -> Iterator[tuple[str, Effect]]:
        for path, source in self._sources.items():
            if source and is_within(original, source):
                yield self._refused_change(os.path.normpath(f"{path}/{original[len(source) :]}"))

    def _of_word(self, stage: StagedPaths, word: str) -> Iterator[tuple[str, Effect]]:
        folders = {executor.workdir or "/" for executor in self._task.executors}
        paths = {os.path.normpath(os.path.join(folder, stage.declared(word))) for folder in folders}
        for path in paths | {each for each in self._inputs if os.path.basename(each) == word}:
            if stage.is_unprotected(path) and not self._sources.keys().isdisjoint((path, *ancestors(path))):
                yield self._refused_change(path)
            elif word.startswith("/") and not stage.is_writable(path):
                folder = os.path.dirname(path)
                beside = (n for n, each in enumerate(self._inputs) if os.path.dirname(each) == folder)
                if (number := next(beside, None)) is not None:
                    yield f"input {number}/../{os.path.basename(path)}", Effect.MOVE
        # On the host, the link to an input may have been moved.
        for link in {os.path.join(stage.work, word), *(stage.work + path for path in paths)}:
            if "\0" not in link and os.path.islink(link):
                yield from self._of_original(os.readlink(link))

    def _of_existing_folder(
        self, stage: StagedPaths, line: str, failed: bool
    ) -> Iterator[tuple[str, Effect]]:
        """The folders of outputs that a program failed on because it wants to make them itself."""
        words = {os.path.normpath(stage.declared(word)) for word in words_in(line)}
        for name, path in self._paths.items():
            folders = [path, *ancestors(path)] if name.startswith("output") else []
            unused = [folder for folder in folders if _is_empty(stage.work + folder)]
            named = [folder for folder in unused if not words.isdisjoint((folder, os.path.basename(folder)))]
            for folder in named or (unused[:1] if failed and "/" not in line else ()):
                yield name + "/.." * folders.index(folder), Effect.MAKE


def _is_empty(folder: str) -> bool:
    inside = members(folder)
    return inside is not None and all(entry.is_dir(follow_symlinks=False) for entry in inside)
