"""Reading a web server's listing of a folder."""

from collections.abc import Iterator
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit


class _Links(HTMLParser):
    """Collects where a page's links lead."""

    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


def entries_of(page: str, asked: str, served: str) -> Iterator[str]:
    """Their names as a URL has them, a subfolder's with a slash. `served` is `asked` after redirects."""
    folders = {(each.hostname, _folder_of(each.path)) for each in map(urlsplit, (asked, served))}
    (links := _Links()).feed(page)
    for target in links.targets:
        with suppress(ValueError):  # no URL at all
            link = urlsplit(urljoin(served, target))
            name = (path := link.path.removesuffix("/")).rpartition("/")[2]
            # The others are for sorting, or lead somewhere else.
            if name and not (link.query or link.fragment) and (link.hostname, _folder_of(path)) in folders:
                yield name + link.path.removeprefix(path)


def _folder_of(path: str) -> str:
    return unquote(path.rpartition("/")[0])
