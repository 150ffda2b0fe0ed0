"""WDL as a `FrontEnd`, and as a service to front ends whose jobs are WDL workflows."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from hpcwdl.containers.references import anchored
from hpcwdl.errors import BadInput, ShardError
from hpcwdl.frontend import Notify, Prepared, Submission
from hpcwdl.model import Json
from hpcwdl.readers.labels import RowLabels
from hpcwdl.site.settings import Site
from hpcwdl.store.files import writing_atomically
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.notes import remark_once
from hpcwdl.store.seen import SeenFiles
from hpcwdl.transfer.lists import Transfer, files_at, images_named
from hpcwdl.wdl.attributes import Defaults
from hpcwdl.wdl.graph import Graph, Invoke
from hpcwdl.wdl.inputs import InputReader
from hpcwdl.wdl.language.program import Program, Task
from hpcwdl.wdl.language.versions import DIALECTS
from hpcwdl.wdl.needed_urls import without_unsupported
from hpcwdl.wdl.once import Variation, choose_calls, suggestion
from hpcwdl.wdl.parameters import Parameters
from hpcwdl.wdl.plan import WorkflowPlan
from hpcwdl.wdl.preview import Preview
from hpcwdl.wdl.remarks import misspellings, unit_remarks, unmet
from hpcwdl.wdl.stored import ProgramCopy, ProgramManifest
from hpcwdl.wdl.url_inputs import UrlInputs, urls_in

if TYPE_CHECKING:
    from hpcwdl.wdl.loading import Loader

_FOLDER = "wdl"


def check(submission: Submission, site: Site, notify: Notify) -> str:
    program = _loader(imports=submission.imports).load(submission.files[0])
    tasks, defaults = program.all_tasks.values(), _defaults(submission, site)
    unitless = _unitless_by_default(tasks, defaults)
    for line in (*misspellings(tasks), *unmet(tasks), *unit_remarks(unitless).values()):
        notify(line)
    count = len(program.all_tasks)
    parts = [f"WDL {program.version}", f"{count} task{'s' * (count != 1)}"]
    if program.workflow:
        parts.insert(1, f"workflow {program.workflow.name}")
    return ", ".join(parts)


def _unitless_by_default(tasks: Iterable[Task], defaults: Defaults) -> Iterator[tuple[Task, dict[str, Json]]]:
    """As each task would be with no inputs given."""
    for task in tasks:
        with suppress(BadInput):  # a call may well give it better values
            yield from Preview(Graph(task, {}, None), {}, os.getcwd(), defaults=defaults).unitless()


def _defaults(submission: Submission, site: Site) -> Defaults:
    """The command line's --time beats an options file."""
    defaults = Defaults(submission.default_attributes, site.defaults.time_unit)
    return defaults.without(["time"]) if site.overrides.time else defaults


def template(submission: Submission, optional: bool = False) -> Json:
    program = _loader(imports=submission.imports).load(submission.files[0])
    return Parameters(program.target(submission.task)).template(optional)


def transfers(submission: Submission, site: Site) -> list[Transfer]:
    program = _loader(imports=submission.imports).load(submission.files[0])
    several = not program.workflow and submission.task is None and len(program.tasks) != 1
    found = []
    for target in program.all_tasks.values() if several else [program.target(submission.task)]:
        reader = InputReader(Parameters(target), check_files=False)
        common = reader.common(submission)
        urls, columns = _urls_among(common, reader.parameters), list[str]()
        if submission.rows:
            _, columns, rows = reader.rows(submission.rows, RowLabels(None))
            urls += [url for _, row in rows for url in _urls_among(row, reader.parameters)]
        reader.problems.raise_any()
        unknown = {*columns, *(name for name in reader.parameters.required() if name not in common)}
        preview = Preview(
            Graph(target, common, unknown),
            common,
            os.getcwd(),
            None,
            _defaults(submission, site),
            site.buckets,
        )
        found += _transfers(preview, urls, os.getcwd())
    return list(dict.fromkeys(found))


def prepare(submission: Submission, run: RunFolder, site: Site, notify: Notify) -> Prepared:
    if len(submission.files) > 1:
        raise BadInput(
            f"{submission.files[1]}: submit takes one WDL document; give inputs with -i or as NAME=VALUE"
        )
    if submission.repeat is not None or submission.partials:
        raise BadInput(
            "--repeat and --partials are for TES templates; give a WDL document a table with --rows"
        )
    copy, loader = ProgramCopy(run, _FOLDER), _loader(_FOLDER, submission.imports)
    program = loader.load(submission.files[0])
    reader = InputReader(
        Parameters(program.target(submission.task)),
        notify=notify,
        buckets=site.buckets,
        links=f"{copy.folder}/listed",
        folders_as_files=not DIALECTS[program.version].paths_must_exist,
    )
    manifest = ProgramManifest(loader.sources, submission.task, os.getcwd(), label=submission.label)
    manifest.default_attributes = _defaults(submission, site).attributes
    common = reader.common(submission)
    if submission.rows is not None:
        _prepare_rows(submission, reader, common, copy, manifest, notify)
    elif submission.once:
        raise BadInput("--once goes with --rows; without it, the workflow runs a single time anyway")
    else:
        reader.require(reader.mentioned, advice="; give {0}=VALUE, or add it to the inputs file")
    reader.problems.raise_any()
    given = {name: _urls_among({name: common[name]}, reader.parameters) for name in common}
    if urls := _localise(common, reader, run):
        manifest.has_urls = True
        copy.write_urls(urls)
    prepared, preview = _store(
        copy, manifest, program, loader.texts, common, chain(*given.values()), site, notify
    )
    prepared = replace(
        prepared,
        imported=[*prepared.imported, *map(str, submission.imports), *reader.tables],
        input_urls=[(name, url) for name in given for url in preview.to_fetch(given[name])],
    )
    needed = (
        url
        for path in preview.needed_files()
        for url in ([urls[path]] if path in urls else preview.to_fetch([path]))
    )
    return without_unsupported(prepared, copy, loader.texts, needed, notify)


def _prepare_rows(
    submission: Submission,
    reader: InputReader,
    common: dict[str, Json],
    copy: ProgramCopy,
    manifest: ProgramManifest,
    notify: Notify,
) -> None:
    assert submission.rows is not None
    row_labels = RowLabels(submission.label)
    table, manifest.columns, rows = reader.rows(submission.rows, row_labels)
    variation = Variation(manifest.columns, common, table.place)
    manifest.rows = _store_rows(copy, variation.watch(rows))
    reader.problems.raise_any()
    if not manifest.rows:
        raise BadInput(f"{table.source} has no rows")
    if labels := row_labels.labels(notify):
        manifest.labelled = True
        copy.write_labels(labels)
    graph = Graph(reader.parameters.target, common, manifest.columns)
    manifest.once = choose_calls(graph, submission.once, variation.varying)
    if advice := suggestion(graph, manifest.once, variation.varying, manifest.rows):
        notify(advice)


def open_plan(run: RunFolder, site: Site, saved: bytes | None, seen: SeenFiles | None = None) -> WorkflowPlan:
    return open_instances(run, _FOLDER, site, saved, seen)


def prepare_instances(
    file: Path | str,
    instances: Sequence[dict[str, Json]],
    run: RunFolder,
    folder: str,
    site: Site,
    *,
    prefixes: Sequence[str] | None = None,
    task: str | None = None,
    check_files: bool = True,
) -> Prepared:
    """Prepare one instance of a document (a path or a URL) for each set of inputs. Raises BadInput.

    All goes into `folder` within `run.documents`. An instance's keys are its prefix, then `.call`. Without
    `check_files`, paths must be absolute, and need to exist only once a shard that takes them starts.
    """
    copy, loader = ProgramCopy(run, folder), _loader(folder)
    program = loader.load(file)
    target = program.target(task)
    names = list(prefixes or (f"{target.name}[{number}]" for number in range(len(instances))))
    parameters = Parameters(target)
    reader = InputReader(parameters, check_files, links=f"{copy.folder}/listed")
    rows = []
    for name, given in zip(names, instances, strict=True):
        reader.mentioned = set()
        rows.append(reader.named(given, where=f"{name}: "))
        reader.require(reader.mentioned, f"{name}: ")
    reader.problems.raise_any()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    manifest = ProgramManifest(
        loader.sources, task, os.getcwd(), columns, _store_rows(copy, rows), names, True
    )
    return _store(copy, manifest, program, loader.texts, {}, (), site, None)[0]


def open_instances(
    run: RunFolder, folder: str, site: Site, saved: bytes | None, seen: SeenFiles | None = None
) -> WorkflowPlan:
    """The plan of what `prepare_instances` prepared. Its `finished` gives each instance's outputs."""
    return WorkflowPlan(ProgramCopy(run, folder), saved, seen or SeenFiles(run), site.defaults.time_unit)


def _loader(folder: str = "", imports: Sequence[Path] = ()) -> "Loader":
    from hpcwdl.wdl.loading import Loader  # a run that is only being moved on needs no parser

    return Loader(folder, imports)


def _store_rows(copy: ProgramCopy, rows: Iterable[dict[str, Json]]) -> int:
    os.makedirs(copy.folder, exist_ok=True)
    encode, count = msgspec.json.Encoder().encode, 0
    with writing_atomically(copy.rows) as stream:
        for row in rows:
            stream.write(encode(row) + b"\n")
            count += 1
    return count


def _localise(common: dict[str, Json], reader: InputReader, run: RunFolder) -> dict[str, str]:
    """Put the path of its copy in the place of each URL. Gives the URLs by those paths."""
    inputs, found = UrlInputs(run, SeenFiles(run)), dict[str, str]()
    for name in (name for name in common if name in reader.parameters.inputs):
        try:
            common[name], urls = inputs.localise(common[name], reader.parameters.inputs[name].type)
            found |= {inputs.copy_of(url): url for url in urls}
        except ShardError as error:
            reader.problems.add(f"input {name}: {error}")
    reader.problems.raise_any()
    return found


def _urls_among(values: dict[str, Json], parameters: Parameters) -> list[str]:
    inputs = parameters.inputs
    return [
        url for name, value in values.items() if name in inputs for url in urls_in(value, inputs[name].type)
    ]


def _urls_of_rows(copy: ProgramCopy, parameters: Parameters) -> Iterable[str]:
    with open(copy.rows, "rb") as rows:
        for line in (line for line in rows if b"://" in line):
            yield from _urls_among(msgspec.json.decode(line), parameters)


def _transfers(preview: Preview, given: Iterable[str], base: str) -> list[Transfer]:
    files = files_at((url, None) for url in dict.fromkeys(preview.to_fetch([*preview.urls(), *given])))
    return images_named(anchored(tuple(preview.images()), base)) + files


def _store(
    copy: ProgramCopy,
    manifest: ProgramManifest,
    program: Program,
    texts: list[str],
    common: dict[str, Json],
    urls: Iterable[str],
    site: Site,
    notify: Notify | None,
) -> tuple[Prepared, Preview]:
    """Without `notify`, it is left to the engine to remark on attributes."""
    if manifest.rows:
        urls = [*urls, *_urls_of_rows(copy, Parameters(program.target(manifest.task)))]
    graph = Graph(
        program.target(manifest.task),
        common,
        None if manifest.rows is None else manifest.columns,
        manifest.once,
    )
    calls = [step for step in graph.steps if isinstance(step, Invoke)]
    manifest.whole_values = False
    copy.write(manifest, texts, common)
    copy.remember(copy.name, program)
    for task in {step.task for step in calls}:
        copy.remember(task.id, task)
    defaults = Defaults(manifest.default_attributes, site.defaults.time_unit)
    preview = Preview(graph, common, manifest.base, manifest.rows, defaults, site.buckets)
    if notify:
        tasks = dict.fromkeys(step.task for step in calls)
        for line in (*misspellings(tasks), *unmet(tasks)):
            notify(line)
        remark_once(copy.run, unit_remarks(preview.unitless()), notify, is_late=False)
    if manifest.label and manifest.rows is None:
        preview.require_labels(manifest.label)
    named_as_usual = manifest.prefixes is None
    name = manifest.prefixes[0].partition("[")[0] if manifest.prefixes else graph.name
    prepared = Prepared(
        name=graph.name,
        uses_images=preview.uses_images(),
        chained=len(calls) > 1,
        totals=preview.totals() if named_as_usual else {},
        calls=[(step.task.name, name + step.call) for step in calls],
        foreseen=list(preview.foreseen()),
        imported=[f"{each.folder}/{os.path.basename(each.name)}" for each in manifest.sources if each.folder],
        transfers=_transfers(preview, urls, manifest.base),
    )
    return prepared, preview
