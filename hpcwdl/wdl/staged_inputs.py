"""A WDL shard's `inputs` folder: a subfolder for each folder that its input files come from."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from hpcwdl.attempt import Attempt
from hpcwdl.json_values import map_texts
from hpcwdl.model import Json
from hpcwdl.staging.effects import CHANGES, Effect, Effects
from hpcwdl.staging.originals import Originals
from hpcwdl.staging.restarts import (
    MISSING,
    READ_ONLY,
    REFUSED,
    LearntEffects,
    LogSearch,
    names_a_full_path,
    words_in,
)
from hpcwdl.staging.staged_files import (
    MOST_STAGED,
    StagedFiles,
    can_hard_link,
    members,
    safe_name,
    small_text,
)
from hpcwdl.store import outages
from hpcwdl.store.companions import Companions, data_names
from hpcwdl.store.files import unique_name
from hpcwdl.store.folder import RunFolder

FEW_NEIGHBOURS = 16  # the rest of a folder this small is linked unasked
MOST_NEIGHBOURS = 2000
_LARGEST_COPIED_UNASKED = 256 << 20
_NAME = re.compile(r"""[^\s/'"`;|&<>()]*""")


class StagedInputs:
    """Chooses where the command finds each input, stages it, and learns from what the command is refused.

    What is learnt is kept under the input's name, plus the relative path for a file in or beside that input.
    """

    def __init__(
        self,
        run: RunFolder,
        attempt: Attempt,
        paths: Mapping[str, Sequence[str]],
        learnt: LearntEffects,
        companions: Companions,
    ) -> None:
        """`paths` has the files and folders of each input."""
        self._run = run
        self._attempt = attempt
        self._paths = {name: own for name, own in paths.items() if own}
        self.has_files = bool(self._paths)
        self._learnt = learnt
        self._companions = companions
        self._on_host = not attempt.images
        self._mode = attempt.shard.staging
        self._effects = Effects()
        self._script = ""
        self._staged_files = StagedFiles(attempt.folder.path, self._on_host, self._mode, self._effect_on)
        self._keys: dict[str, str] = {}  # by staged path
        self._neighbours: list[str] = []
        self._used_folders: list[str] = []  # the originals of those beside an input that the command uses
        self._root = attempt.folder.inputs
        self._in_place = {
            name
            for name, own in self._paths.items()
            if self._mode == "in-place" or (not self._mode and len(own) > MOST_STAGED and not learnt[name])
        }
        self._lay_out()

    def is_staged(self, name: str) -> bool:
        return name in self._paths and name not in self._in_place

    def places(self, name: str) -> Callable[..., str]:
        """The function that tells where the command finds each of an input's files."""
        places = {} if name in self._in_place else self._places
        return lambda path, *_: places.get(path, path)

    def original(self, path: str) -> str:
        """What a path stands for, even before it is made."""
        folder, _, rest = path.rpartition("/")
        while path.startswith(self._root) and folder:
            if folder in self._sources:
                return self._planned.get(path) or f"{self._sources[folder]}/{rest}"
            folder, _, name = folder.rpartition("/")
            rest = f"{name}/{rest}"
        return path

    def text_of(self, path: str) -> str | None:
        """That of a list or a script, for predicting the command's effects."""
        if path.startswith((f"{self._attempt.folder.written}/", f"{self._run.written}/")):
            return small_text(path, 64 << 20)
        return small_text(self._planned[path]) if path in self._planned else None

    def adapt(self, effects: Effects) -> bool:
        """Take in what the command will do. True if that gives some input another path."""
        self._effects = effects
        in_place = self._in_place if self._mode else set(filter(self._suits_in_place, self._paths))
        if in_place == self._in_place:
            return False
        self._in_place = in_place
        self._lay_out()
        return True

    def make(self, effects: Effects, script: str) -> None:
        self._effects, self._script = effects, script
        for folder in self._sources:
            outages.make_folders(folder)
        staged = [
            (name, path) for name in self._paths if name not in self._in_place for path in self._paths[name]
        ]
        for name, original in staged:
            self._add(original, self._places[original], name)
        for name, original in staged if self._has_few_folders() else ():
            for companion in self._companions.of(original.rstrip("/")):
                self._add_beside(companion, self._places[original], f"{name}/..", is_companion=True)
        for place, name in self._one_input_per_folder().items() if self._has_few_folders() else ():
            for neighbour in self._wanted_neighbours(os.path.dirname(place), name, script):
                self._add_beside(
                    neighbour, place, f"{name}/../{os.path.basename(neighbour)}", is_companion=False
                )

    def reads(self) -> list[str]:
        """What a container must see."""
        beside = set(self._neighbours) | self._planned.keys()
        linked = [self._staged_files.exposed.get(path) for path in self._keys if path not in beside]
        return [path for own in self._paths.values() for path in own] + list(filter(None, linked))

    def watch_originals(self) -> Originals:
        """For a command on the host."""
        inputs = [path for name in self._in_place for path in self._paths[name]]
        inputs += self._used_folders
        others: list[str] = []
        for path, original in self._staged_files.files().items():
            is_exposed = path in self._staged_files.exposed
            if "/.." in self._key_of(path) and not data_names(os.path.basename(path)):
                # No input, so anybody may write to it by its own path, as to a log.
                others += [original] * (is_exposed and not self._names_original(original))
            elif is_exposed or self._names_original(original):  # a copy does not lead to it
                inputs.append(original)
        return Originals(
            inputs, others, self._run.path, strict=not self._mode, hard_linked=self._staged_files.hard_linked
        )

    def refusals(self, code: int, wanted: Sequence[str]) -> dict[str, Effect]:
        """What a command that has ended was refused, by key. It was kept from writing to `wanted`."""
        if self._mode or not self._paths:
            return {}
        found: dict[str, Effect] = {}
        logs = LogSearch(self._attempt.folder)
        needed = [each for path in wanted for each in self._refused_effects(path)]
        for line in logs.lines(REFUSED):
            named = [each for word in words_in(line) for each in self._refused_effects(word)]
            unnamed = not (self._on_host or named) and READ_ONLY.search(line) and not names_a_full_path(line)
            needed += self._more_of_all() if unnamed else named
        needed += self._missed_neighbours(logs.lines(MISSING), failed=code != 0)
        for key, effect in needed:
            found[key] = found.get(key, Effect.NONE) | effect
            if effect & CHANGES:
                name = key.partition("/")[0]
                found[name] = found.get(name, Effect.NONE) | Effect.MOVE
        return found

    def as_output(self, value: Json) -> Json:
        """An input that is passed on is the original, unless it or what is beside it has changed."""
        return map_texts(value, self._passed_on, keys=True) if self._planned else value

    def _passed_on(self, path: str) -> str:
        if self._root != self._attempt.folder.inputs and path.startswith(f"{self._attempt.folder.inputs}/"):
            passed = self._passed_on(self._root + path.removeprefix(self._attempt.folder.inputs))
            return path if passed.startswith(self._root) else passed
        if path in self._planned and self._staged_files.is_untouched(path):
            folder = os.path.dirname(path)
            if folder not in self._is_as_staged:
                inside = (f"{folder}/{name}" for name in os.listdir(folder))
                self._is_as_staged[folder] = all(map(self._staged_files.is_untouched, inside))
            if self._is_as_staged[folder]:
                return self._planned[path]
        return path

    def tidy(self, outputs: Sequence[str]) -> None:
        """Point output links at the originals. The staged files stay, since a list may name them."""
        for link in filter(outages.islink, outputs if self._planned else ()):
            target = os.readlink(link)
            if os.path.dirname(link) == self._attempt.folder.work and self._passed_on(target) != target:
                os.symlink(self._passed_on(target), draft := f"{self._attempt.folder.path}/.{unique_name()}")
                os.replace(draft, link)
        self._staged_files.free_space()
        unasked = [path for path in self._neighbours if not self._is_around(os.path.dirname(path))]
        if unasked and not any(
            p.startswith(self._root) or outages.islink(p) or outages.isdir(p) for p in outputs
        ):
            for path in filter(self._staged_files.is_untouched, unasked):
                with suppress(OSError):
                    os.unlink(path)

    def _lay_out(self) -> None:
        """A subfolder has its source's name, in which commands look for a sample's name."""
        originals = [path for name, own in self._paths.items() if name not in self._in_place for path in own]
        if originals and self._root == self._attempt.folder.inputs:
            self._root = safe_name(self._root, f"{self._attempt.tmpdir}/.inputs", originals)
        folders: dict[str, str] = {}
        taken: set[str] = set()
        self._places: dict[str, str] = {}  # by original
        self._is_as_staged: dict[str, bool] = {}
        by_name = {os.path.basename(path): path for path in originals}
        for path in originals:
            source, name = os.path.split(os.path.normpath(path))
            source = self._joined(source, name, by_name)
            if source not in folders:
                top = last = os.path.basename(source) or "root"
                while top in taken:
                    top = f"{len(folders)}{'_' * (top != last)}{top if top != last else ''}"
                taken.add(top)
                folders[source] = f"{self._root}/{last}" if top == last else f"{self._root}/{top}/{last}"
            self._places[path] = f"{folders[source]}/{name or 'root'}"
        self._sources = {folder: source for source, folder in folders.items()}
        self._planned = {place: path for path, place in self._places.items()}

    def _joined(self, source: str, name: str, by_name: Mapping[str, str]) -> str:
        """An index that an earlier call wrote beside its input goes beside that input again."""
        if (
            source.startswith(f"{self._run.calls}/")
            and "/inputs/" in source
            and by_name[name] == f"{source}/{name}"
        ):
            for data in (*data_names(name), os.path.splitext(name)[0]):
                with suppress(OSError, KeyError):
                    if os.path.samefile(f"{source}/{data}", by_name[data]):
                        return os.path.dirname(by_name[data])
        return source

    def _names_original(self, path: str) -> bool:
        return bool(self._effects.on(path)) or (len(self._script) < 1 << 16 and path in self._script)

    def _has_few_folders(self) -> bool:
        """A gather that is staged whole may read from 100,000, which are not listed."""
        return len(self._sources) <= MOST_STAGED * len(self._paths)

    def _one_input_per_folder(self) -> dict[str, str]:
        """The place of one input in each subfolder, and that input's name."""
        first: dict[str, tuple[str, str]] = {}
        for name in filter(self.is_staged, self._paths):
            for place in map(self._places.__getitem__, self._paths[name]):
                first.setdefault(os.path.dirname(place), (place, name))
        return dict(first.values())

    def _suits_in_place(self, name: str) -> bool:
        """Whether the command only reads it, and links would cost too much or mislead the command."""
        effects, own = self._effects, self._paths[name]
        effect, folders = self._learnt[name], set()
        for place in map(self.places(name), own) if effects.by_path else ():
            folder = place.rpartition("/")[0]
            if found := effects.on(place) or effects.below(place):
                effect |= found | effects.below(place)
            if folder not in folders:
                folders.add(folder)
                effect |= _from_folder(effects, folder)
        if effect & CHANGES:
            return False
        if len(own) > MOST_STAGED or effect & Effect.ABOVE:
            return True
        if not self._on_host:  # where a write is refused, and then tried again
            return bool(effect & ~Effect.SCRIPTED) or any(
                outages.isdir(path) and not self._is_small(path) for path in own
            )
        if effect & Effect.ARCHIVE and sum(map(_size, own)) > _LARGEST_COPIED_UNASKED:
            return True
        return any(self._is_costly_to_link(path, effect) for path in own)

    def _is_small(self, folder: str) -> bool:
        inside = members(folder, FEW_NEIGHBOURS)
        if inside is None or any(entry.is_symlink() for entry in inside):
            return False
        return self._staged_files.has_room_for([entry.stat().st_size for entry in inside if entry.is_file()])

    def _is_costly_to_link(self, path: str, effect: Effect) -> bool:
        if outages.isdir(path) and members(path) is None:
            return True
        if effect & Effect.INSPECT and not can_hard_link(path, self._attempt.folder.path):
            return True
        if effect & Effect.AROUND and _names(os.path.dirname(path), MOST_NEIGHBOURS) is None:
            return True
        return len(self._companions.of(path)) > 2 * MOST_STAGED

    def _is_around(self, folder: str) -> bool:
        return bool(self._effects.directly_in(folder) & Effect.AROUND)

    def _wanted_neighbours(self, folder: str, name: str, script: str) -> list[str]:
        source = self._sources[folder]
        if self._is_around(folder) or self._learnt[name] & Effect.AROUND:
            names = _names(source, None) or []
        else:
            rests = script.split(f"{folder}/")[1:] if len(self._sources) <= MOST_STAGED else []
            names = [found[0] for found in map(_NAME.match, rests) if found]
            if len(self._sources) <= FEW_NEIGHBOURS and source != os.path.expanduser("~"):
                names += _names(source, FEW_NEIGHBOURS) or []
        paths = (f"{source}/{each}" for each in dict.fromkeys(names) if each.strip("."))
        return [path for path in paths if not f"{self._run.path}/".startswith(f"{path}/")]

    def _add(self, original: str, place: str, key: str) -> None:
        if place not in self._keys:
            self._keys[place] = key
            learnt = self._learnt[key]
            self._staged_files.add(
                original, place, lambda inner: bool(learnt or self._effects.below(inner) & CHANGES), learnt
            )

    def _add_beside(self, original: str, beside: str, key: str, is_companion: bool) -> None:
        place = f"{os.path.dirname(beside)}/{os.path.basename(original)}"
        effect = self._effects.on(place) | self._effects.below(place) | self._learnt[key]
        if place in self._keys or effect & Effect.MAKE or not outages.exists(original):
            return
        if effect & CHANGES or (is_companion and outages.isfile(original)):
            self._add(original, place, key)
        elif self._on_host and outages.isdir(original):
            self._add_neighbouring_folder(original, place, key, is_asked=is_companion or bool(effect))
        else:
            self._keys[place] = key
            self._staged_files.link(original, place)
            self._neighbours += [place] * (not is_companion)

    def _add_neighbouring_folder(self, original: str, place: str, key: str, is_asked: bool) -> None:
        """On the host, where a link to it would let the command empty it."""
        is_used = is_asked or place in self._script or self._learnt[key.split("/")[0]] & Effect.AROUND
        is_wanted = is_used or self._is_around(os.path.dirname(place))
        if is_used and (self._mode or members(original) is None):  # some of it may be a plain link
            self._used_folders.append(original)
        if self._mode == "copy":
            rebuilds = self._is_cheap_to_copy(original)
        else:
            most = MOST_NEIGHBOURS if is_wanted else FEW_NEIGHBOURS
            rebuilds = (_names(original, most) if is_wanted else members(original, most)) is not None
        if rebuilds:
            self._add(original, place, key)
        elif is_wanted or self._mode:  # else a command that misses it gets another try
            self._keys[place] = key
            self._staged_files.link(original, place)

    def _is_cheap_to_copy(self, folder: str) -> bool:
        return members(folder) is not None and _size(folder) <= _LARGEST_COPIED_UNASKED

    def _key_of(self, path: str) -> str:
        above = path
        while above and above not in self._keys:
            above = above.rpartition("/")[0]
        return self._keys[above] + path[len(above) :] if above else ""

    def _effect_on(self, path: str) -> Effect:
        of_folder = self._effects.on(os.path.dirname(path)) & (Effect.INSPECT | Effect.ARCHIVE)
        return self._effects.on(path) | of_folder | self._learnt[self._key_of(path)]

    def _refused_effects(self, word: str) -> Iterator[tuple[str, Effect]]:
        """What follows from a refused change to the file that a word in a message names."""
        path = os.path.normpath(os.path.join(self._attempt.folder.work, word))
        real = os.path.realpath(path) if "\0" not in path and len(word) > 1 else ""
        for place, original in self._staged_files.exposed.items() if real else ():
            same = path in (place, original) or place.endswith(f"/{word}")
            if same or (outages.lexists(path) and real == os.path.realpath(original)):
                if os.access(original, os.R_OK):
                    yield self._key_of(place), Effect.EDIT if outages.isfile(original) else Effect.MOVE
            elif path.startswith(f"{place}/") or word.startswith(f"{os.path.basename(place)}/"):
                yield self._key_of(place), Effect.MOVE
            elif word.startswith(f"{os.path.realpath(original)}."):  # a program that looks through links
                yield self._key_of(place), Effect.INSPECT
        for name in self._in_place if word.startswith("/") else ():
            if any(path.startswith(os.path.dirname(own) + "/") for own in self._paths[name]):
                yield name, Effect.MOVE

    def _more_of_all(self) -> list[tuple[str, Effect]]:
        if self._in_place:
            return [(name, Effect.MOVE) for name in self._in_place]
        linked = self._staged_files.exposed.keys() - self._neighbours
        return [(self._key_of(place), Effect.EDIT) for place in linked]

    def _missed_neighbours(self, lines: list[str], failed: bool) -> Iterator[tuple[str, Effect]]:
        words = {word for line in lines for word in words_in(line)}
        names = {os.path.basename(word) + ending for word in words for ending in ("", ".py")}
        names |= {word.partition("/")[0] for word in words}
        for place, name in islice(self._one_input_per_folder().items(), MOST_STAGED if words else 0):
            folder = os.path.dirname(place)
            inside = [word[len(folder) :] for word in words if word.startswith(f"{folder}/")]
            if any(
                rest.startswith("/../") and outages.exists(self._sources[folder] + rest) for rest in inside
            ):
                yield name, Effect.ABOVE
            sought = {rest.split("/")[1] for rest in inside} | (names if failed else set())
            there = sought.intersection(_names(self._sources[folder], None) or ()) if sought else ()
            if any(f"{folder}/{each}" not in self._keys for each in there):
                yield name, Effect.AROUND


def _from_folder(effects: Effects, folder: str) -> Effect:
    """What is done to a folder, or to other files in it, as far as it matters to an input there."""
    on, inside = effects.on(folder), effects.directly_in(folder)
    if not (on or inside):
        return Effect.NONE
    above = Effect.ABOVE if on & (Effect.AROUND | Effect.ABOVE) else Effect.NONE
    return inside & CHANGES | on & (Effect.INSPECT | Effect.ARCHIVE) | above


def _size(path: str) -> int:
    inside = (entry.path for entry in members(path) or () if entry.is_file())
    return sum(map(os.path.getsize, inside)) if outages.isdir(path) else os.path.getsize(path)


def _names(folder: str, most: int | None) -> list[str] | None:
    """None if there are more than `most`."""
    with outages.ignoring_absence(), os.scandir(folder) as entries:
        names = [entry.name for entry in islice(entries, most and most + 1)]
        return sorted(names) if most is None or len(names) <= most else None
    return []
