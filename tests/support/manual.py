"""The manual's pages, and the code in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_SPAN = re.compile(r"(`+)(.+?)\1", re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str
    before: str  # the page up to the block


def page_name(page):
    return str(page.relative_to(ROOT))


def blocks(page, *languages):
    text = page.read_text()
    found = (Block(match[1], match[2], text[: match.start()]) for match in _BLOCK.finditer(text))
    return [block for block in found if block.language in languages]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def code_spans(text):
    return [" ".join(match[2].split()) for match in _SPAN.finditer(text)]


def without_code_spans(text):
    return _SPAN.sub("", text)
