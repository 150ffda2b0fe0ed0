"""Recognising secrets among a task's variables, and keeping them out of what others can read."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, BinaryIO

from hpcwdl.json_values import map_texts
from hpcwdl.transfer.urls import redact

if TYPE_CHECKING:  # --help imports this module, and msgspec is slow to import
    from hpcwdl.model import Json

MASK = "***"
SHORTEST_SECRET = 8  # of a value that is masked where its name does not stand beside it
_SHORTEST_MASKED = 4  # masking "1" or "no" wherever it stands would garble a log
_CHUNK_BYTES = 1 << 20

# These patterns stay text, since most elements never need them compiled.
SECRET_WORDS = (
    r"pass(?:word|wd|phrase)|secret(?![eio])|credentials?|authoriz|webhook|token(?!i[sz]|s)"
    r"|(?:api|access|account|private|secret|licen[sc]e|ssh)[_.-]?key"
)
# The further words here mark a secret only at the end of a name.
_SECRET_NAME = rf"(?i){SECRET_WORDS}|(^|[_.-])(pass|pw|key|auth|creds?|cookie|bearer|jwt|dsn)$|_(pat|pwd)$"
# QC_PASS=true and OBJECT_KEY=reads/a.fq are not what their names suggest.
_ORDINARY_VALUE = r"(?i)true|false|pass|fail|none|null|[\w./-]*/[\w.-]+\.[a-z]\w{0,4}"
_IDENTIFIER_NAME = r"(?i)sample|md5|sha\d|checksum|digest|commit|(^|_)(name|id|label)$"
# A long run of letters and digits without the separators that names have.
_RANDOM = r"(?=[A-Za-z0-9+]*\d)(?=[A-Za-z0-9+]*[A-Za-z])[A-Za-z0-9+]{20}"
_URL_USER = r"://([^/?#\s]+)@|://([^/?#:\s]*:(?!\d*(?:[/?#]|$))[^@\s]+)@"
_QUERY = r"\?([\w.%-]+=[^\s'\"]+)"
_URL = r"[a-zA-Z][a-zA-Z0-9+]{0,15}://[^\s'\"]+"
# In a program's text. Neither takes in a placeholder or a brace, so WDL stays sound when they are masked.
_QUERY_FIELD = r"[?&]([\w.-]+)=([\w%.+/=-]+)(?![\w%.+/=-]|[~$]\{)"
_LITERAL = r"""(?<![\w-])([\w-]+)["']?[ ]*[=:][ ]*(["'])([^"'{}$\\\n]+)\2"""


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return re.search(_SECRET_NAME, name) is not None


def is_identifier_name(name: str) -> bool:
    """Whether it names a sample or a checksum, whose value may look random and is no secret."""
    return re.search(_IDENTIFIER_NAME, name) is not None and not is_secret_name(name)


def is_secret(name: str, value: str) -> bool:
    if is_secret_name(name):
        return re.fullmatch(_ORDINARY_VALUE, value) is None
    return bool(re.search(_RANDOM, value)) and not (re.match(r"/|\w+://", value) or is_identifier_name(name))


def url_secrets(text: str) -> list[str]:
    """The logins and queries of the URLs in a text, and their longer parts, which may be printed alone."""
    found = []
    if "@" in text:
        for match in re.finditer(_URL_USER, text):
            login = match[1] or match[2]
            found += [login, login.partition(":")[2]]
    if "?" in text:
        for query in re.findall(_QUERY, text):
            values = (pair.partition("=")[2] for pair in query.split("&"))
            found += [query, *(value for value in values if len(value) >= SHORTEST_SECRET)]
    return [secret for secret in found if len(secret) >= _SHORTEST_MASKED]


def secrets_among(variables: Iterable[tuple[str, str]]) -> list[str]:
    """The secrets in these variables, known by their names, by looking random, or by their place in a URL."""
    found = []
    for name, value in variables:
        if len(value) < _SHORTEST_MASKED:
            continue
        found += url_secrets(value)
        if is_secret(name, value):
            # A key of several lines is seldom printed whole.
            found += [value, *(line for line in value.splitlines() if len(line) >= SHORTEST_SECRET)]
    return list(dict.fromkeys(found))


def _is_named_secret(name: str, value: str) -> bool:
    """Whether the name marks the value as a secret. The path of a file that holds a secret is not one."""
    long_enough = len(value) >= _SHORTEST_MASKED and is_secret_name(name)
    return long_enough and is_secret(name, value) and not (value.startswith("/") and os.path.exists(value))


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    """The values of the secret variables that are long enough to be masked wherever a task prints them."""
    named = (value for name, value in environment.items() if _is_named_secret(name, value))
    return [value for value in named if len(value) >= SHORTEST_SECRET]


def secrets_by_name(value: "Json", name: str = "") -> list[str]:
    """The secrets in a workflow's inputs, at any depth. Looking random does not count, since barcodes do."""
    if isinstance(value, str):
        return (url_secrets(value) if "://" in value else []) + [value] * _is_named_secret(name, value)
    if isinstance(value, dict):
        return [each for key, item in value.items() for each in secrets_by_name(item, _nearer(name, key))]
    return [each for item in value for each in secrets_by_name(item, name)] if isinstance(value, list) else []


def mask_values(value: "Json", known: list[str], name: str = "") -> "Json":
    """A copy without what `secrets_by_name` finds in it, and without the known secrets."""
    if isinstance(value, str):
        if _is_named_secret(name, value):
            return MASK
        return mask(redact_urls(value), known) if known else redact_urls(value)
    if isinstance(value, dict) and "$stored" in value:  # a reference to a large value: see store.values
        return MASK if is_secret_name(name) else value
    if isinstance(value, dict):
        return {redact_urls(key): mask_values(item, known, _nearer(name, key)) for key, item in value.items()}
    return [mask_values(item, known, name) for item in value] if isinstance(value, list) else value


def _nearer(name: str, member: str) -> str:
    return name if is_secret_name(name) else member


def redact_urls(text: str) -> str:
    return re.sub(_URL, lambda url: redact(url[0]), text) if "://" in text else text


def credentials_in(program: str) -> list[str]:
    """The secrets written into a program's text: in its URLs, and in quotes after a name such as `token`."""
    found = [value for name, _, value in re.findall(_LITERAL, program) if _is_named_secret(name, value)]
    for url in re.findall(_URL, program):
        found += [each for each in url_secrets(url.partition("?")[0]) if not re.search(r"[{}$]", each)]
        fields = re.findall(_QUERY_FIELD, url)
        found += [
            value for name, value in fields if is_secret_name(name) or re.search(r"(?i)sig(nature)?$", name)
        ]
    return [secret for secret in dict.fromkeys(found) if len(secret) >= _SHORTEST_MASKED]


def mask(value: "Json", secrets: Iterable[str]) -> "Json":
    """A text, or every text in a JSON value, with the secrets replaced."""
    ordered = sorted(secrets, key=len, reverse=True)

    def masked(text: str) -> str:
        for secret in ordered:
            text = text.replace(secret, MASK)
        return text

    return map_texts(value, masked) if ordered else value


def reveals(names: list[str], secrets: list[str]) -> bool:
    """Whether a name is or was a secret, or holds one that is too long to be there by chance."""
    text = "\n".join(["", *names, ""])
    return any((each if len(each) >= SHORTEST_SECRET else f"\n{each}\n") in text for each in (MASK, *secrets))


def copy_masked(source: BinaryIO, target: BinaryIO, secrets: Iterable[str]) -> None:
    """Copy a log of any size, replacing also the secrets that lie across two reads."""
    ordered = sorted(map(os.fsencode, secrets), key=len, reverse=True)
    pattern = re.compile(b"|".join(map(re.escape, ordered)) or b"(?!)")
    held_back = len(ordered[0]) - 1 if ordered else 0
    pending = b""
    while True:
        chunk = source.read(_CHUNK_BYTES)
        pending += chunk
        decided = max(0, len(pending) - held_back) if chunk else len(pending)
        done = 0
        for match in pattern.finditer(pending) if ordered else ():
            if match.start() >= decided:
                break
            target.write(pending[done : match.start()] + MASK.encode())
            done = match.end()
        target.write(pending[done:decided])
        pending = pending[max(done, decided) :]
        if not chunk:
            return
