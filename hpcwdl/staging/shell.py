"""Scanning a shell script without running it, to tell which programs get which words.

The result is an estimate. Every branch is read once, and a word is a list of all the values that it may take.
What cannot be known is UNKNOWN, and what cannot be understood is skipped.
"""

import os
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from itertools import islice, product
from typing import Protocol

UNKNOWN = "\0"
_MOST_VALUES = 200_000
_GAP = re.compile(r"(?:[ \t\r]|\\\n)*(?:#.*)?")
_OPERATOR = re.compile(r"\n|;+|&&|\|\||\|&?|&(?!>)|[()]")
_REDIRECTION = re.compile(r"(?:\d*|&)(<<<|<<-?|>>|>\||<>|[<>]&|[<>](?!\())[ \t]*")
_PLAIN = re.compile(r"""[^\s;&|()<>'"`$\\]+""")
_PLAIN_WORDS = re.compile(r"""(?:/[^\s;&|()<>'"`$\\]*[ \t]+)+""")
_QUOTED = re.compile(r'[^"`$\\]+')
_IN_BRACES = re.compile(r"""[^}'"`$\\]+""")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[[^\]\n]*\])?(\+?)=")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|[\d@*])|\$\{([#!]?\w+|[@*])(?:\[[^\]]*\])?(##?|%%?|:?[-=+?]|//?)?")
_LOOP_INPUT = re.compile(r"\bdone[ \t]*(?=<)")
_KEYWORDS = frozenset(
    ["if", "then", "elif", "else", "while", "until", "do", "!", "{", "export", "local", "declare", "readonly"]
)


class CommandHandler(Protocol):
    """Receives the commands that `ShellScanner` finds."""

    cwd: str

    def run(self, words: list[str], piped: list[str], variables: Mapping[str, list[str]]) -> list[str]:
        """Gives the words that the command would print, as far as they are known."""

    def write(self, path: str) -> None: ...

    def read(self, path: str) -> list[str]:
        """The words in a file, if it can be read beforehand."""


class ShellScanner:
    """Reads a shell script once, and passes each command in it to a handler."""

    def __init__(self, text: str, variables: Mapping[str, list[str]], handler: CommandHandler) -> None:
        self._text = text
        self._at = 0
        self._variables = dict(variables)
        self._handler = handler

    def commands(self, closer: str = "") -> list[str]:
        """Read up to `closer` or the end. Gives what the last command would print."""
        words: list[str] = []
        piped: list[str] = []
        printed: list[str] = []
        documents: list[tuple[str, list[str]]] = []  # each here-document's last line, and its command
        while True:
            self._take(_GAP)
            ended = self._at >= len(self._text) or bool(closer and self._skip(closer))
            operator = None if ended else self._take(_OPERATOR)
            if ended or operator:
                if words:
                    printed = self._run(words, piped)
                if ended:
                    return printed
                assert operator
                words, piped = [], printed if operator[0] in ("|", "|&") or (piped and not words) else []
                if operator[0] == "(":
                    printed = self._subshell(")")
                while operator[0] == "\n" and documents:
                    self._here_document(*documents.pop(0))
            elif redirection := self._take(_REDIRECTION):
                if redirection[1] in ("<<", "<<-"):
                    documents.append((self._word()[0], words))
                else:
                    piped = self._redirect(redirection[1]) or piped
            elif not words and (assignment := self._take(_ASSIGNMENT)):
                self._assign(assignment[1], bool(assignment[2]))
            elif paths := self._take(_PLAIN_WORDS):  # a gather may have 100,000
                words += paths[0].split()
            else:
                start, values = self._at, self._word()
                if self._at == start:
                    self._at += 1
                elif words or not (values[0] in _KEYWORDS or values[0].startswith("-")):
                    words += values

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _skip(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _up_to(self, closer: str) -> str:
        end = self._text.find(closer, self._at)
        start, end = self._at, len(self._text) if end < 0 else end
        self._at = end + len(closer)
        return self._text[start:end]

    def _subshell(self, closer: str) -> list[str]:
        cwd = self._handler.cwd
        printed = self.commands(closer)
        self._handler.cwd = cwd
        return printed

    def _run(self, words: list[str], piped: list[str]) -> list[str]:
        if words[0] == "for" and words[2:3] == ["in"]:
            self._variables[words[1]] = words[3:]
        elif words[0] in ("read", "mapfile", "readarray"):
            self._variables |= dict.fromkeys(words[1:], piped or self._loop_input())
        else:
            return self._handler.run(words, piped, self._variables)
        return []

    def _loop_input(self) -> list[str]:
        """What `done < list` further on feeds to a loop."""
        start, fed = self._at, []
        if done := _LOOP_INPUT.search(self._text, start):
            self._at = done.end()
            if redirection := self._take(_REDIRECTION):
                fed = self._redirect(redirection[1])
        self._at = start
        return fed

    def _redirect(self, operator: str) -> list[str]:
        """Read a redirection. Gives the words that it feeds to the command."""
        if self._skip("<("):
            return self._subshell(")")
        targets = self._word()
        if operator == "<<<":
            return [word for target in targets for word in target.split()]
        if operator == "<":
            return [word for target in targets for word in self._handler.read(target)]
        for target in targets if "&" not in operator else ():
            self._handler.write(target)
        return []

    def _here_document(self, last_line: str, words: list[str]) -> None:
        end = re.compile(rf"^[ \t]*{re.escape(last_line)}[ \t]*$|\Z", re.MULTILINE).search(
            self._text, self._at
        )
        assert end
        body, self._at = self._text[self._at : end.start()], end.end()
        if words:
            self._handler.run([words[0], "-c", body, *words[1:]], [], self._variables)

    def _assign(self, name: str, adds: bool) -> None:
        values = list(self._variables.get(name, ())) if adds else []
        if self._skip("("):
            while self._take(_GAP) and self._at < len(self._text) and not self._skip(")"):
                start = self._at
                values += filter(None, self._word())
                self._at += self._at == start
        else:
            values += self._word()
        self._variables[name] = values

    def _word(self, plain: re.Pattern[str] = _PLAIN) -> list[str]:
        """The values that the next word may have."""
        parts: list[list[str]] = []
        while True:
            if match := self._take(plain):
                parts.append([match[0]])
            elif self._skip("\\"):
                parts.append([self._text[self._at : self._at + 1].strip("\n")])
                self._at += 1
            elif self._text.startswith(("$", "`"), self._at):
                values = self._expansion() or [UNKNOWN]
                parts.append(values if plain is _QUOTED else [w for v in values for w in v.split() or [""]])
            elif plain is _QUOTED:
                break
            elif self._skip("'"):
                parts.append([self._up_to("'")])
            elif self._skip('"'):
                parts.append(self._word(_QUOTED))
                self._skip('"')
            elif self._skip("<(") or self._skip(">("):
                self._subshell(")")
                parts.append([UNKNOWN])
            else:
                break
        return ["".join(each) for each in islice(product(*parts), _MOST_VALUES)]

    def _expansion(self) -> list[str]:
        """The values of the `$...` or backquoted text that comes next. Empty if they are unknown."""
        if self._skip("`"):
            return ShellScanner(self._up_to("`"), self._variables, self._handler)._subshell("")
        if self._skip("$(("):
            self._up_to("))")
            return []
        if self._skip("$("):
            return self._subshell(")")
        if not (match := self._take(_VARIABLE)):
            self._at += 1
            return ["$"]
        name = match[1] or match[2]
        values = [self._handler.cwd] if name == "PWD" else self._variables.get(name, [])
        if match[1]:
            return values
        operand = self._word(_IN_BRACES)[0]
        self._skip("}")
        if not match[3]:
            return [] if operand else values
        if match[3] == "%" and operand == "/*":
            return self._handler.run(["dirname", *values], [], {})
        return list(map(_operation(match[3], operand), values or [UNKNOWN]))


def _operation(operator: str, operand: str) -> Callable[[str], str]:
    """The function that an expansion such as ${name%.gz} applies to the variable's value."""

    def without_end(value: str) -> str:
        cuts = range(len(value) + 1) if len(operator) == 2 else range(len(value), -1, -1)
        return next((value[:cut] for cut in cuts if fnmatchcase(value[cut:], operand)), value)

    def without_start(value: str) -> str:
        cuts = range(len(value), -1, -1) if len(operator) == 2 else range(len(value) + 1)
        return next((value[cut:] for cut in cuts if fnmatchcase(value[:cut], operand)), value)

    if operator == "##" and operand == "*/":
        return os.path.basename
    if operator[0] in "%#":
        return without_end if operator[0] == "%" else without_start
    if operator[0] == "/":
        old, _, new = operand.lstrip("%#").partition("/")
        return lambda value: value.replace(old, new) if old and old in value else UNKNOWN
    if operator[-1] == "+":
        return lambda _: operand
    return lambda value: operand if value in ("", UNKNOWN) else value
