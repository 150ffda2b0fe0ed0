"""Advice for syntax errors that come from pasting text out of a web page, a chat or a terminal."""

import re

_CAUSES = (
    (re.compile(r"^\s*```"), "remove Markdown's ``` lines"),
    (re.compile("[\u00a0\u202f\u3000]"), "a no-break or wide space stands there; type an ordinary one"),
    (re.compile("[\u200b\ufeff]"), "an invisible character stands there; type the line again"),
    (re.compile("[\u201c\u201d\u201e\u2018\u2019]"), "write straight quotes in place of the curly ones"),
    (re.compile("\x1b"), "remove the terminal's colour codes"),
)


def paste_advice(text: str) -> str:
    """A suffix for the message about a syntax error in this text, or nothing."""
    return next((f"; {advice}" for pattern, advice in _CAUSES if pattern.search(text)), "")
