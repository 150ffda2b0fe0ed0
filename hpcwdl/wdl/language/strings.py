"""The escapes and the indentation of WDL's strings and commands."""

import re
import sys

_ESCAPE = re.compile(r"\\([0-7]{3}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = dict(zip("\\\"'~$ntrbfav\n", [*"\\\"'~$\n\t\r\b\f\a\v", ""], strict=True))
_SURROGATES = range(0xD800, 0xE000)


def unescape(text: str) -> str:
    """Decode a string literal. An unknown escape stays as it is: patterns like "\\.bam$" are everywhere."""

    def decode(match: re.Match[str]) -> str:
        code = match[1]
        if len(code) == 1:
            return _ESCAPED.get(code, match[0])
        number = int(code, 8) if code[0].isdigit() else int(code[1:], 16)
        if number > sys.maxunicode or number in _SURROGATES:
            raise ValueError(f"{match[0]} is not a character")
        return chr(number)

    return _ESCAPE.sub(decode, text) if "\\" in text else text


def command_texts(texts: list[str]) -> list[str]:
    """`texts` are the pieces between a command's placeholders."""
    *pieces, last = (text.replace("\\>>>", ">>>") for text in _without_margins(texts))
    return [*pieces, last + "\n"]


def multi_line_texts(texts: list[str]) -> list[str]:
    joined = [re.sub(r"(\\\\)|\\\n[ \t]*", lambda match: match[1] or "", text) for text in texts]
    return [unescape(text.replace("\\>>>", ">>>")) for text in _without_margins(joined)]


def _without_margins(texts: list[str]) -> list[str]:
    """Without the blank start and end, and without the indentation that all lines share."""
    texts = [texts[0].lstrip(" \t").removeprefix("\n"), *texts[1:]]
    texts[-1] = texts[-1].rstrip(" \t").removesuffix("\n")
    lines = "~".join(texts).split("\n")  # a placeholder makes its line one that is not blank
    width = min((len(line) - len(rest) for line in lines if (rest := line.lstrip())), default=0)
    margin = re.compile(rf"\n.{{0,{width}}}")
    return [margin.sub("\n", "\n" + texts[0])[1:], *(margin.sub("\n", text) for text in texts[1:])]
