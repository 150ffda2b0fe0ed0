"""Predicting from a command's text what it will do to which files.

That decides whether an input is staged as a link or a copy. `restarts` deals with what was not predicted.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import dropwhile

from hpcwdl.paths import has_wildcard
from hpcwdl.staging.effects import Effect, Effects
from hpcwdl.staging.shell import UNKNOWN, ShellScanner

Read = Callable[[str], str | None]  # the text of a list or a script at an absolute path, if it is to be had

_SHELLS = ("bash", "sh", "dash", "ash", "zsh", "ksh", "source", ".")
_LANGUAGES = re.compile(r"python[\d.]*|perl|R|Rscript|ruby|julia|node")
_WRAPPERS = ("time", "env", "nice", "nohup", "exec", "command", "sudo", "timeout", "stdbuf", "busybox")
_PACKERS = {"gzip": ".gz", "pigz": ".gz", "bgzip": ".gz", "bzip2": ".bz2", "xz": ".xz", "zstd": ".zst"}
_UNPACKERS = ("gunzip", "unpigz", "bunzip2", "unxz", "unzstd")
_EDITORS = ("tee", "touch", "chmod", "chown", "chgrp", "truncate", "shred", "sponge", "dos2unix", "mac2unix")
_BWA = (".amb", ".ann", ".bwt", ".pac", ".sa")
# What a program, or a program's subcommand, writes beside the file that it is given.
_INDEXERS = {
    "samtools faidx": (".fai", ".gzi"),
    "samtools fqidx": (".fai", ".gzi"),
    "samtools index": (".bai", ".csi", ".crai"),
    "sambamba index": (".bai",),
    "bcftools index": (".csi", ".tbi"),
    "tabix": (".tbi", ".csi"),
    "bwa index": _BWA,
    "bwa-mem2 index": (*_BWA, ".0123", ".bwt.2bit.64"),
    "gatk IndexFeatureFile": (".idx", ".tbi"),
}
_PATH = r"""["'](/[^"'\n]+)["']"""
_EFFECTS_IN_CODE = (
    (Effect.EDIT, re.compile(_PATH + r""", *(?:mode *= *|open *= *)?["'](?:a|w|r[bt]?\+)[bt+]*["']""")),
    (Effect.EDIT, re.compile(_PATH + r", *append *= *T")),
    (Effect.EDIT, re.compile(r"""["']\+?>>? *(?:["'], *["'])?(/[^"'\n]+)["']""")),
    (Effect.MOVE, re.compile(r"\b(?:rename|remove|unlink|rmtree|move)\( *" + _PATH)),
    (Effect.AROUND, re.compile(r"\bdirname\( *" + _PATH)),
    (Effect.AROUND, re.compile(_PATH + r"\)\.(?:parent|with_name)\b")),
)
_SEES_LINKS = re.compile(
    r"\b(tarfile|make_archive|lstat|islink|is_symlink|realpath|resolve\(|normalizePath|abs_path|tar[( ])"
)
_SCRIPT = re.compile(r".*\.(py|pl|R|r|rb|jl|sh|bash)")
_MAX_DEPTH = 8


def predict_effects(argv: Sequence[str], env: Mapping[str, str], cwd: str, read: Read) -> Effects:
    """What the command would do to files. `cwd` and the paths in the result are as the command sees them."""
    programs = _ProgramEffects(cwd, read)
    with suppress(RecursionError):
        programs.run(list(argv), [], {name: [value] for name, value in env.items()})
    return programs.effects


class _ProgramEffects:
    """Knows what common programs do with their arguments, and follows files through `mv` and `ln`."""

    def __init__(self, cwd: str, read: Read) -> None:
        self.cwd = cwd
        self.effects = Effects()
        self._read = read
        self._folders: set[str] = set()  # that the command makes
        # A new name -> the old ones, each with whether the author knows the new name to be a link.
        self._renames: dict[str, list[tuple[str, bool]]] = {}
        self._depth = 0

    def write(self, path: str) -> None:
        self._note([path], Effect.EDIT)

    def read(self, path: str) -> list[str]:
        return (self._read(self._absolute(path)) or "").split()

    def run(self, words: list[str], piped: list[str], variables: Mapping[str, list[str]]) -> list[str]:
        while words and os.path.basename(words[0]) in _WRAPPERS:
            words = list(dropwhile(lambda word: re.match(r"-|\d|\w+=", word), words[1:]))
        if not words:
            return []
        program, arguments = os.path.basename(words[0]), words[1:]
        for word in arguments:
            if "../" in word or word.endswith(".."):
                self.effects.add(self._absolute(word.partition("..")[0]), Effect.ABOVE)
        if program in ("xargs", "parallel"):
            return self.run(_expanded_command(arguments, piped), [], variables)
        if program in _SHELLS:
            self._run_shell(arguments, variables)
        elif "/" in words[0] and (self._read(self._absolute(words[0])) or "").startswith("#!"):
            self._run_shell(words, variables)
        elif program == "find":
            return self._run_find(arguments, variables)
        elif _LANGUAGES.fullmatch(program):
            first, *given = list(dropwhile(lambda word: word.startswith("-"), arguments)) or [""]
            self._run_code(
                self._read(self._absolute(first)) or first, [word for word in given if word != "-"]
            )
        elif program == "cat" and arguments[:1] == ["-c"]:  # a here-document, which is often a script
            self._run_code(arguments[1], [])
        if _SCRIPT.fullmatch(program) or (program in _SHELLS and "-c" not in arguments):
            self._note(_possible_paths(arguments), Effect.SCRIPTED)
        options = [word for word in arguments if word.startswith("-")]
        flags = {
            each for word in options for each in ([word.partition("=")[0]] if word[:2] == "--" else word)
        }
        operands = [word for word in arguments if word and not word.startswith("-")]
        self._note_changes(program, flags, operands)
        self._note_renames(program, flags, operands)
        if program in ("tar", "rsync") and not flags.isdisjoint(("T", "--files-from")):
            operands += piped + [word for each in _possible_paths(arguments) for word in self.read(each)]
        self._note_inspections(program, flags, operands)
        return self._output_of(program, operands, piped)

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.cwd, path))

    def _note(self, paths: Sequence[str], effect: Effect) -> None:
        for path in filter(None, paths):
            for each in self._earlier_names(self._absolute(path), effect, _MAX_DEPTH):
                self.effects.add(each, effect)

    def _earlier_names(self, path: str, effect: Effect, depth: int) -> Iterator[str]:
        """The path, and the earlier names of the file that the effect reaches through it."""
        yield path
        if not (self._renames and depth):
            return
        same = [name for name in self._renames if fnmatchcase(name, path)] if has_wildcard(path) else [path]
        if Effect.INSPECT in effect:  # of a folder, and so of what was moved into it
            same += [name for name in self._renames if name.startswith(f"{path}/")]
        for name in same:
            for old, is_link in self._renames.get(name, ()):
                if effect is Effect.EDIT or (effect & (Effect.INSPECT | Effect.SCRIPTED) and not is_link):
                    yield from self._earlier_names(old, effect, depth - 1)
        folder = path
        while folder := folder.rpartition("/")[0]:
            for old, _ in self._renames.get(folder, ()):
                yield from self._earlier_names(old + path[len(folder) :], effect, depth - 1)
            for old, _ in self._renames.get(f"{folder}/*", ()):
                if fnmatchcase(each := os.path.dirname(old) + path[len(folder) :], old):
                    yield each

    def _run_shell(self, arguments: list[str], variables: Mapping[str, list[str]]) -> None:
        """Scan the script or the `-c` text that a shell is given."""
        rest = list(dropwhile(lambda word: word.startswith("-") or word == "pipefail", arguments))
        if not rest or self._depth >= _MAX_DEPTH:
            return
        is_text = any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in arguments[: -len(rest)])
        text = rest[0] if is_text else self._read(self._absolute(rest[0])) or ""
        given = rest[2:] if is_text else rest[1:]
        if text.startswith("#!") and _LANGUAGES.search(text.partition("\n")[0]):
            self._run_code(text, given)
            return
        numbered = {str(number): [word] for number, word in enumerate(given[:9], 1)}
        cwd = self.cwd
        self._depth += 1
        ShellScanner(text, {**variables, **numbered, "@": given, "*": given}, self).commands()
        self._depth -= 1
        self.cwd = cwd

    def _run_code(self, text: str, arguments: list[str]) -> None:
        """Scan Python, Perl or R. Only paths that are literal, given as arguments or in a list are seen."""
        text = _with_literal_paths(text, arguments)
        for effect, pattern in _EFFECTS_IN_CODE:
            self._note(pattern.findall(text), effect)
        paths = re.findall(_PATH, text) + _possible_paths(arguments)
        self._note(paths, Effect.SCRIPTED)
        if _SEES_LINKS.search(text):
            self._note(
                paths + [word for path in paths[:20] for word in self.read(path) if "/" in word],
                Effect.INSPECT,
            )

    def _run_find(self, arguments: list[str], variables: Mapping[str, list[str]]) -> list[str]:
        follows = "-L" in arguments or "-follow" in arguments
        arguments = list(dropwhile(lambda word: word in ("-L", "-H", "-P"), arguments))
        tests = list(dropwhile(lambda word: not word.startswith(("-", "(", "!")), arguments))
        tops = arguments[: len(arguments) - len(tests)] or ["."]
        name = tests[tests.index("-name") + 1] if "-name" in tests[:-1] else "*"
        found = [f"{top}/*{name.lstrip('*')}" for top in tops]
        if not follows:
            self._note([*tops, *found], Effect.INSPECT)
        if "-delete" in tests:
            self._note(found, Effect.MOVE)
        if "-exec" in tests:
            self.run(_expanded_command(tests[tests.index("-exec") + 1 :], found), [], variables)
        return found

    def _note_changes(self, program: str, flags: set[str], operands: list[str]) -> None:
        if program in _PACKERS or program in _UNPACKERS:
            if flags.isdisjoint(("c", "t", "l", "--stdout", "--to-stdout", "--test", "--list")):
                unpacks = program in _UNPACKERS or not flags.isdisjoint(("d", "--decompress"))
                follows_links = program == "bgzip" or not flags.isdisjoint(("f", "--force"))
                made = [
                    os.path.splitext(each)[0] if unpacks else each + _PACKERS[program] for each in operands
                ]
                self._note(operands, Effect.MOVE if follows_links else Effect.EDIT)
                self._note(made, Effect.MAKE)
                if "r" in flags:
                    self._note([f"{each}/*" for each in operands], Effect.EDIT)
        elif program in _EDITORS:
            self._note(operands, Effect.EDIT)
            if "R" in flags:
                self._note([f"{each}/*" for each in operands], Effect.EDIT)
        elif program in ("sed", "perl") and not flags.isdisjoint(("i", "--in-place")):
            self._note(operands, Effect.EDIT if "--follow-symlinks" in flags else Effect.MOVE)
        elif program in ("rm", "unlink", "rmdir"):
            self._note(operands, Effect.MOVE)
            for each in operands:
                self._renames.pop(self._absolute(each), None)
        elif program == "dd":
            self._note([each[3:] for each in operands if each.startswith("of=")], Effect.EDIT)
        elif program == "mkdir":
            self._folders.update(map(self._absolute, operands))
            self._note(operands, Effect.MOVE if flags & {"p", "--parents"} else Effect.MAKE)
        elif program in ("cd", "pushd") and operands:
            self.cwd = self._absolute(operands[0])
        elif endings := _INDEXERS.get(program) or _INDEXERS.get(" ".join([program, *operands[:1]])):
            self._note([each + ending for each in operands for ending in endings], Effect.EDIT)

    def _note_renames(self, program: str, flags: set[str], operands: list[str]) -> None:
        if program not in ("mv", "ln", "cp") or not operands:
            return
        if "t" in flags:
            operands = [*operands[1:], operands[0] + "/"]
        *sources, target = operands if len(operands) > 1 else [*operands, "."]
        is_folder = len(sources) > 1 or target.endswith(("/", ".")) or self._absolute(target) in self._folders
        is_link = not flags.isdisjoint(("s", "--symbolic", "--symbolic-link"))
        copies = program == "cp" and not is_link and "l" not in flags
        for source in sources:
            name = "*" if has_wildcard(source) else os.path.basename(source.rstrip("/"))
            new = f"{target}/{name}" if is_folder or name == "*" else target
            if name != "*":
                self._note([new], Effect.EDIT if copies else Effect.MOVE)
            if not (is_link or copies):
                self._note([source], Effect.MOVE if program == "mv" else Effect.LINK)
            if not copies and UNKNOWN not in new:
                self._renames.setdefault(self._absolute(new), []).append((self._absolute(source), is_link))

    def _note_inspections(self, program: str, flags: set[str], operands: list[str]) -> None:
        """Note the operands of programs that treat a link differently from a file."""
        if program in ("readlink", "realpath"):
            sees_links = True
        elif program == "tar":
            mode = flags | set(operands[0] if operands and operands[0].isalpha() else "")
            sees_links = not mode.isdisjoint(("c", "r", "--create")) and mode.isdisjoint(
                ("h", "--dereference")
            )
            operands = [*operands, *(f"{one}/{other}" for one in operands[:4] for other in operands[:20])]
        elif program in ("grep", "egrep", "fgrep"):
            sees_links = not flags.isdisjoint(("r", "--recursive"))
            operands = operands[1:] or ["."]
        elif program == "zip":
            sees_links = "y" in flags
        else:
            sees_links = flags.isdisjoint(("L", "--dereference", "--copy-links")) and (
                program in ("stat", "du", "file", "rsync")
                or (program == "ls" and not flags.isdisjoint("ls"))
                or (
                    program == "cp"
                    and not flags.isdisjoint(("r", "R", "a", "d", "P", "--recursive", "--archive"))
                )
            )
        if sees_links:
            self._note(operands, Effect.INSPECT | Effect.ARCHIVE if program == "tar" else Effect.INSPECT)

    def _output_of(self, program: str, operands: list[str], piped: list[str]) -> list[str]:
        """The words that a program would print, as far as they can be known."""
        if program == "dirname":
            self._note(operands, Effect.AROUND)
            return [os.path.dirname(each.rstrip("/")) or "." for each in operands]
        if program == "basename":
            if len(operands) == 2 and "/" not in operands[1]:
                return [os.path.basename(operands[0]).removesuffix(operands[1])]
            return [os.path.basename(each.rstrip("/")) for each in operands]
        if program in ("readlink", "realpath", "pwd"):
            return [self._absolute(each) for each in operands or ["."]]
        if program in ("echo", "printf", "ls"):
            return operands
        if program in ("cat", "sort", "uniq", "head", "tail", "cut", "grep", "tr"):
            return piped + [word for each in operands[-3:] for word in self.read(each)]
        return []


def _with_literal_paths(code: str, arguments: list[str]) -> str:
    """The code with paths in the place of its arguments, and of the variables that are set to a path."""

    def argument(match: re.Match[str]) -> str:
        position = int(match[2]) - (match[1] != "$ARGV")
        return f'"{arguments[position]}"' if 0 <= position < len(arguments) else match[0]

    code = re.sub(r"(sys\.argv|\$ARGV|\bargs)\[(\d{1,3})\]", argument, code)
    paths = dict(re.findall(r"(?<![\w$])(\$?\w+) *(?:=|<-) *(?:Path\()?" + _PATH, code))
    return re.sub(r"\$?\w+(?= *[,)])", lambda m: f'"{paths[m[0]]}"' if m[0] in paths else m[0], code)


def _possible_paths(arguments: list[str]) -> list[str]:
    """The arguments that may be paths, including the a and b of `--reads=a,b`."""
    plain = (word.rpartition("=")[2] for word in arguments if "\n" not in word)
    return [each for word in plain for each in word.split(",") if each and not each.startswith("-")]


def _expanded_command(arguments: list[str], items: list[str]) -> list[str]:
    """The command of `xargs`, `parallel` or `find -exec`, with all its items at once."""
    if ":::" in arguments:
        arguments, items = arguments[: arguments.index(":::")], arguments[arguments.index(":::") + 1 :]
    words = list(dropwhile(lambda word: re.match(r"-|\d|\{\}$", word), arguments))
    words = [word for word in words if word not in (";", "+")]
    if not any("{}" in word for word in words):
        return words + items
    return [
        each
        for word in words
        for each in ([word.replace("{}", i) for i in items] if "{}" in word else [word])
    ]
