"""Cutting a document into the tokens of wdl.lark."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache

from lark import Token

from hpcwdl.wdl.language.expressions import Position
from hpcwdl.wdl.language.syntax import MAX_NESTING, TOO_DEEP, Malformed
from hpcwdl.wdl.language.versions import Dialect

ENDS_TOO_SOON = "syntax error: the document ends too soon; is a }, a quote or >>> missing?"
_BLANK = r"(?:[ \t\r\n]+|\#[^\r\n]*)*"
_TOKEN = re.compile(
    _BLANK
    + r"""(?:
      (?P<word>[A-Za-z][A-Za-z0-9_]*)
    | (?P<NUMBER>0[xX][0-9a-fA-F]+|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    | (?P<quote>["']|<<<)
    | (?P<OPERATOR>\|\||&&|[=!<>]=|\*\*|[<>*/%])
    | (?P<mark>.)
    | (?P<end>))""",
    re.VERBOSE | re.DOTALL,
)
_NEXT = re.compile(_BLANK + r"(<<<|==|.?)", re.DOTALL)
_PLAIN_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_OUTPUT_REFERENCE = re.compile(r"\w+(?:\.\w+)*(?:\s*\.\s*\*)?")
_BUILT_IN_TYPES = {"Array", "Boolean", "File", "Float", "Int", "Map", "Object", "Pair", "String"}
_KEPT = "import scatter if env input output runtime requirements hints meta parameter_meta command"
_KEYWORDS = {word: word.upper() for word in [*_KEPT.split(), "true", "false", "None", "null"]} | {
    word: f"_{word.upper()}"
    for word in ("as", "alias", "struct", "enum", "task", "workflow", "in", "then", "else", "call", "after")
}
_KEYWORDS_BEFORE_COLONS = ("input", "true", "false", "None")
_OPTIONS = ("sep", "default", "true", "false")
_CLOSERS = {"{": "}", "<<<": ">>>", '"': '"', "'": "'"}


@cache
def _text_pattern(opener: str, marks: str, is_command: bool) -> re.Pattern[str]:
    """Matches text, and then the start of a placeholder or the text's end."""
    closer = _CLOSERS[opener]
    escapes = {"{": "", "<<<": r"\\\\|\\>>>|"}[opener] if is_command else r"\\>>>|\\.|"
    ending = rf"[{marks}]\{{|{closer}"
    return re.compile(rf"((?:[^\\{marks}{closer[0]}]+|{escapes}(?!{ending}).)*)({ending}|)", re.DOTALL)


class Lexer:
    """The tokens of one document. A keyword is a name wherever the parser does not expect that keyword."""

    def __init__(
        self,
        text: str,
        dialect: Dialect,
        marks: Mapping[str, str],
        expected: Callable[[], Collection[str]],
    ) -> None:
        """`marks` has the grammar's name for each bracket, comma and so on."""
        self._text, self._dialect, self._marks, self._expected = text, dialect, marks, expected
        self._offset = 0
        self._line, self._line_start, self._counted = 1, 0, 0
        # One for each open bracket. That of a placeholder is the pattern of the text around it.
        self._open: list[re.Pattern[str] | None] = []

    def tokens(self, start: int) -> Iterator[Token]:
        self._offset = start
        while (match := _TOKEN.match(self._text, self._offset)) and (kind := match.lastgroup) != "end":
            assert kind
            value, (start, self._offset) = match[kind], match.span(kind)
            if kind == "word":
                yield from self._word(value, start)
            elif kind == "mark":
                yield self._token(self._marks.get(value, "unknown"), value, start)
                if value in "([{":
                    self._enter(None, start)
                elif value in ")]}" and self._open and (pattern := self._open.pop()):
                    yield from self._text_tokens(pattern)
            elif kind == "quote":
                yield from self._string(value, start)
            else:
                yield self._token(kind, value, start)

    def position(self, offset: int) -> Position:
        """Offsets must not go down."""
        if newlines := self._text.count("\n", self._counted, offset):
            self._line += newlines
            self._line_start = self._text.rindex("\n", self._counted, offset) + 1
        self._counted = offset
        return self._line, offset - self._line_start + 1

    def _token(self, kind: str, value: str, start: int) -> Token:
        return Token(kind, value, start, *self.position(start))

    def _enter(self, pattern: re.Pattern[str] | None, start: int) -> None:
        self._open.append(pattern)
        if len(self._open) > MAX_NESTING:
            raise Malformed(self.position(start), TOO_DEEP)

    def _word(self, word: str, start: int) -> Iterator[Token]:
        if word not in _KEYWORDS and word not in _OPTIONS and not self._dialect.names_outputs:
            yield self._token("NAME", word, start)
            return
        following = _NEXT.match(self._text, self._offset)
        assert following
        kind = self._kind_of_word(word, following[1], start)
        if kind in ("OPTION", "COMMAND"):
            self._offset = following.end()
        elif kind == "OUTPUT_REFERENCE" and (reference := _OUTPUT_REFERENCE.match(self._text, start)):
            word, self._offset = "".join(reference[0].split()), reference.end()
        yield self._token(kind, word, start)
        if kind == "COMMAND":
            marks = self._dialect.heredoc_marks if following[1] == "<<<" else self._dialect.placeholder_marks
            yield from self._text_tokens(_text_pattern(following[1], marks, True))

    def _kind_of_word(self, word: str, following: str, start: int) -> str:
        expected, keyword = self._expected(), _KEYWORDS.get(word)
        if following == "=" and word in _OPTIONS and "OPTION" in expected:
            return "OPTION"
        if following == ":" and word not in _KEYWORDS_BEFORE_COLONS:
            return "NAME"
        if keyword and keyword in expected and (word != "command" or following in ("{", "<<<")):
            if self._dialect.has(word):
                return keyword
            if following == "{" or "NAME" not in expected:
                raise Malformed(self.position(start), self._dialect.lacks(word))
        if self._dialect.names_outputs and "OUTPUT_REFERENCE" in expected and word not in _BUILT_IN_TYPES:
            return "OUTPUT_REFERENCE"
        return "NAME"

    def _string(self, opener: str, start: int) -> Iterator[Token]:
        if "PLAIN_STRING" in self._expected() and (match := _PLAIN_STRING.match(self._text, start)):
            self._offset = match.end()
            yield self._token("PLAIN_STRING", match[0][1:-1], start)
            return
        yield self._token("HEREDOC" if opener == "<<<" else "QUOTE", opener, start)
        if opener == "<<<" and not self._dialect.has("a multi-line string"):
            raise Malformed(self.position(start), self._dialect.lacks("a multi-line string"))
        marks = self._dialect.multi_line_marks if opener == "<<<" else self._dialect.placeholder_marks
        yield from self._text_tokens(_text_pattern(opener, marks, False))

    def _text_tokens(self, pattern: re.Pattern[str]) -> Iterator[Token]:
        match = pattern.match(self._text, self._offset)
        assert match
        (text, ending), self._offset = match.groups(), match.end()
        if not ending:
            raise Malformed(self.position(match.start()), ENDS_TOO_SOON)
        yield self._token("TEXT", text, match.start())
        yield self._token("PLACEHOLDER" if ending.endswith("{") else "_END_OF_TEXT", ending, match.start(2))
        if ending.endswith("{"):
            self._enter(pattern, match.start(2))
