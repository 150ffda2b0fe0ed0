"""What can be done with a document without running it."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from hpcwdl.errors import BadInput
from hpcwdl.frontend import Notify, Submission
from hpcwdl.frontends import front_end
from hpcwdl.model import Json
from hpcwdl.readers.text import read_text
from hpcwdl.site.loading import load_site
from hpcwdl.transfer.lists import Fetching, images_named

if TYPE_CHECKING:
    from hpcwdl.fetcher.pull import Pulled
    from hpcwdl.wdl.options import WorkflowOptions

PathLike = str | os.PathLike[str]
Imports = PathLike | Sequence[PathLike] | None
OptionsFile = PathLike | Mapping[str, Json] | None
Kind = Literal["wdl", "tes", "tibanna"]

_WDL_STATEMENT = re.compile(
    r"^[ \t]*(?:version[ \t]+[\w.-]+[ \t]*(?:#.*)?$|(?:task|workflow|struct)\s+\w+\s*\{)",
    re.MULTILINE,
)


def ignore(message: str) -> None:
    """The `notify` of a caller that gave none."""


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def import_places(given: Imports) -> tuple[Path, ...]:
    places = [given] if isinstance(given, str | os.PathLike) else given or ()
    return tuple(Path(os.path.expanduser(place)) for place in places)


def workflow_options(given: OptionsFile, kind: Kind) -> "WorkflowOptions":
    from hpcwdl.wdl.options import read_options

    if given is not None and kind != "wdl":
        raise BadInput("--options holds Cromwell's options, so it is only for WDL documents")
    return read_options({} if given is None else given)


def identify(submission: Submission) -> tuple[Kind, Submission]:
    """The kind of a submission's documents, by their content, and the submission with them parsed."""
    parsed: dict[Path, Json] = {}
    kinds = [_kind_of(file, parsed) for file in submission.files]
    if not kinds:
        raise BadInput("name a file to submit")
    if len(kinds) > 1 and set(kinds) != {"tibanna"}:
        raise BadInput(
            f"{submission.files[1]}: only Tibanna job descriptions can be submitted together; "
            "give inputs with -i FILE or NAME=VALUE"
        )
    if submission.imports and kinds[0] != "wdl":
        raise BadInput(f"--imports is for WDL documents, and {submission.files[0]} is not one")
    return kinds[0], replace(submission, parsed=parsed)


def _kind_of(file: Path, parsed: dict[Path, Json]) -> Kind:
    text = read_text(file)
    is_json = re.match(r"\s*[{\[]", text)
    if not is_json and _WDL_STATEMENT.search(text):
        return "wdl"
    # A broken WDL file is best explained by the WDL parser.
    if (
        not is_json
        and file.suffix.lower() == ".wdl"
        and not re.search(r"^(executors|template|args):", text, re.M)
    ):
        return "wdl"
    del text

    from hpcwdl.readers.documents import read_document
    from hpcwdl.tes.frontend import recognises as is_tes
    from hpcwdl.tibanna.frontend import recognises as is_tibanna

    document = parsed[file] = read_document(file, lazy=("vars", "partials"))
    if is_tibanna(document):
        return "tibanna"
    if is_tes(document):
        return "tes"
    raise BadInput(
        f"{file} is not WDL, a TES task (with `executors`), a batch (with `template`) or a Tibanna job "
        "(with `args`). Name the document first, then give a table with --rows or an inputs file with -i"
    )


def check(
    file: PathLike, *, imports: Imports = None, site: PathLike | None = None, notify: Notify | None = None
) -> str:
    """Validate a document and sum it up in a line. Raises BadInput."""
    kind, submission = identify(Submission([Path(file)], imports=import_places(imports)))
    return front_end(kind).check(submission, load_site(optional_path(site)), notify or ignore)


def template(
    file: PathLike, task: str | None = None, *, optional: bool = False, imports: Imports = None
) -> Json:
    """A skeleton of a document's inputs."""
    kind, submission = identify(Submission([Path(file)], task=task, imports=import_places(imports)))
    return front_end(kind).template(submission, optional)


def pull(
    file: PathLike,
    inputs: PathLike | dict[str, Json] | None = None,
    *,
    assignments: dict[str, str] | None = None,
    task: str | None = None,
    rows: PathLike | None = None,
    imports: Imports = None,
    options: OptionsFile = None,
    site: PathLike | None = None,
    refresh: bool = False,
    notify: Notify | None = None,
    watch: Callable[[Fetching], None] | None = None,
) -> "list[Pulled]":
    """Put a document's images and URLs into the caches. Tries them all before it raises for any."""
    from hpcwdl.fetcher.pull import pull_all

    given = inputs if isinstance(inputs, dict) else optional_path(inputs)
    kind, submission = identify(
        Submission(
            [Path(file)], assignments or {}, given, task, optional_path(rows), imports=import_places(imports)
        )
    )
    submission = replace(submission, default_attributes=workflow_options(options, kind).default_attributes)
    settings = load_site(optional_path(site))
    of_the_site = images_named((table.container,) for table in settings.tasks.values() if table.container)
    wanted = dict.fromkeys([*front_end(kind).transfers(submission, settings), *of_the_site])
    ordered = sorted(wanted, key=lambda transfer: transfer.kind != "image")
    return pull_all(ordered, settings, notify or ignore, watch, refresh=refresh)
