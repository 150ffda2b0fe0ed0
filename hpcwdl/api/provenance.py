"""What `submit` leaves for others to read: how the run came about, and its WDL without secrets."""

import json
import os
import pwd
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice

import msgspec

from hpcwdl import __version__
from hpcwdl.cache.origins import sha256_of
from hpcwdl.masking import (
    MASK,
    credentials_in,
    is_secret_name,
    mask,
    mask_values,
    secrets_by_name,
    secrets_in,
)
from hpcwdl.model import Json
from hpcwdl.privacy import submitted_secrets
from hpcwdl.report.provenance import Document, Invocation, Provenance, read_provenance
from hpcwdl.report.safe_text import printable, without_secrets
from hpcwdl.report.sharing import begin_sharing, share_file
from hpcwdl.store.files import read_bytes, write_record, writing_atomically
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.host_clocks import note_clock
from hpcwdl.store.info import RunInfo

# Each is searched for in every input and log. Further ones, as in a column, are still masked by their names.
_SECRETS_LISTED = 200
_ROWS_AT_ONCE = 1000


def record_provenance(
    run: RunFolder, info: RunInfo, files: Iterable[str], assignments: Mapping[str, str]
) -> None:
    begin_sharing(run)
    os.makedirs(run.provenance, exist_ok=True)
    note_clock(run, info.host)
    documents = [Document(printable(path), sha256_of(path)) for path in files if os.path.isfile(path)]
    if info.kind == "wdl":
        inputs, fetched = _share_wdl(run)
        documents += fetched
        hidden = submitted_secrets(run) + secrets_by_name(dict(assignments))
    else:
        from hpcwdl.tes.secrets import is_safe_to_show

        hidden = [value for name, value in assignments.items() if not is_safe_to_show(name, value)]
        inputs = mask_values(dict(assignments), hidden)
    write_record(run.submitted_as, Provenance(info.id, _invocation(hidden), [], documents, inputs))


def record_resubmission(run: RunFolder, info: RunInfo) -> None:
    known = read_provenance(run, info)
    known.resubmitted.append(_invocation(submitted_secrets(run)))
    os.makedirs(run.provenance, exist_ok=True)
    write_record(run.submitted_as, known)


def _invocation(hidden: list[str]) -> Invocation:
    hidden, user = hidden + secrets_in(os.environ), str(os.getuid())
    with suppress(KeyError):
        user = pwd.getpwuid(os.getuid()).pw_name
    words = [os.path.basename(sys.argv[0]), *sys.argv[1:]] if sys.argv else []
    command = [
        printable(_shown_word(word, before, hidden))
        for before, word in zip(["", *words], words, strict=False)
    ]
    return Invocation(__version__, command, printable(os.getcwd()), user, os.uname().nodename, time.time())


def _shown_word(word: str, before: str, hidden: list[str]) -> str:
    """A word of the command line without secrets. A Python program may have a --password of its own."""
    if before.startswith("-") and "=" not in before and is_secret_name(before):
        return MASK
    name, _, value = word.partition("=")
    return without_secrets(word, hidden + secrets_by_name({name: value}))


def _share_wdl(run: RunFolder) -> tuple[dict[str, Json], list[Document]]:
    """Copy the WDL documents and inputs to shared/, masked. Returns the inputs and the URLs' documents."""
    from hpcwdl.wdl.stored import ProgramCopy

    copy, shared = ProgramCopy(run, "wdl"), ProgramCopy(run.as_shared(), "wdl")
    manifest, inputs = copy.manifest(), copy.inputs()
    sources = [copy.source(manifest, number) for number in range(len(manifest.sources))]
    texts = [read_bytes(path).decode() for path in sources]
    secrets = dict.fromkeys(
        [*secrets_by_name(inputs), *(each for text in texts for each in credentials_in(text))]
    )
    known = list(islice(secrets, _SECRETS_LISTED))
    os.makedirs(shared.folder)
    for name in os.listdir(copy.folder):
        path, target = f"{copy.folder}/{name}", f"{shared.folder}/{name}"
        if path in sources:
            text = texts[sources.index(path)]
            shown = mask(text, credentials_in(text))
            share_file(path, target, None if shown == text else shown.encode())
        elif path == copy.rows:
            secrets |= dict.fromkeys(_share_rows(path, target, known))
        elif name.endswith(".json"):  # a secret that is a common word must not garble names and labels
            content = msgspec.json.decode(read_bytes(path))
            masked = mask_values(content, known if content == inputs else [])
            share_file(path, target, None if masked == content else msgspec.json.encode(masked))
    if secrets:
        spelt = (form for secret in islice(secrets, _SECRETS_LISTED) for form in _spellings(secret))
        write_record(run.secrets, list(dict.fromkeys(spelt)), 0o600)
    named = zip(manifest.sources, sources, strict=True)
    fetched = [Document(source.name, sha256_of(path)) for source, path in named if not source.folder]
    return mask_values(inputs, known), fetched


def _spellings(secret: str) -> list[str]:
    """A secret as it is, and as `write_json` or a command may escape it."""
    return [secret, *(json.dumps(secret, ensure_ascii=only)[1:-1] for only in (False, True))]


def _share_rows(path: str, target: str, known: list[str]) -> list[str]:
    """Copy the rows to `target` with their secrets masked. Returns the first of those secrets."""
    decode, encode = msgspec.json.Decoder().decode, msgspec.json.Encoder().encode_lines
    secrets: list[str] = []
    with open(path, "rb") as stream, writing_atomically(target) as copy:
        while rows := list(map(decode, islice(stream, _ROWS_AT_ONCE))):
            copy.write(encode(shown := mask_values(rows, known)))
            if len(secrets) < _SECRETS_LISTED and shown != rows:
                secrets += secrets_by_name(rows)
    return secrets
