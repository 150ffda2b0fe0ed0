"""Starting a run."""

import os
import shutil
import time as clock
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, TypedDict

from typing_extensions import Unpack

from hpcwdl import log
from hpcwdl.api.admission import check_new_run, unmatched_tables
from hpcwdl.api.documents import (
    Imports,
    OptionsFile,
    PathLike,
    identify,
    ignore,
    import_places,
    optional_path,
    workflow_options,
)
from hpcwdl.api.edits import record_submission
from hpcwdl.api.options import read_time
from hpcwdl.api.provenance import record_provenance
from hpcwdl.api.publishing import begin_publishing, publishing_place
from hpcwdl.api.run import Run, open_run
from hpcwdl.cache import index
from hpcwdl.engine import control
from hpcwdl.engine.context import Context
from hpcwdl.engine.fetching_here import fetching_here
from hpcwdl.engine.jobs import JobScript
from hpcwdl.engine.policies import Watch
from hpcwdl.errors import BadInput, HpcwdlError
from hpcwdl.frontend import Notify, Prepared, Submission
from hpcwdl.frontends import front_end
from hpcwdl.links import keep_name
from hpcwdl.model import Json
from hpcwdl.readers.paths import for_nodes, not_utf8
from hpcwdl.scheduler.connect import has_slurm
from hpcwdl.scheduler.protocol import Unreachable
from hpcwdl.site.disks import name_on_nodes
from hpcwdl.site.loading import load_site
from hpcwdl.site.settings import Overrides, Site
from hpcwdl.store import registry
from hpcwdl.store.files import mark, unique_name, write_record
from hpcwdl.store.folder import RunFolder, plain_name
from hpcwdl.store.info import ALL_RUNS, FORMAT, RunInfo, save_environment
from hpcwdl.transfer.buckets import record_buckets

Files = PathLike | Sequence[PathLike]
Inputs = PathLike | dict[str, Json] | None


class Options(TypedDict, total=False):
    """The keyword arguments that match the options of `hpcwdl submit`."""

    assignments: dict[str, str] | None  # NAME=VALUE
    task: str | None
    imports: Imports
    options: OptionsFile  # Cromwell's
    rows: PathLike | Iterable[Mapping[str, Json]] | None
    once: str | Sequence[str] | None
    label: str | None
    repeat: int | None
    partials: PathLike | None
    dir: PathLike | None
    executor: Literal["slurm", "local"] | None
    containers: bool
    site: PathLike | None
    partition: str | None
    account: str | None
    qos: str | None
    reservation: str | None
    clusters: str | None
    time: str | None
    max_parallel: int | None
    reuse: PathLike | Run | Sequence[PathLike | Run] | None  # or "all"
    publish: PathLike | None
    overwrite: bool
    fail_fast: bool
    notify: Notify | None  # is given each message meant for the user


def submit(
    file: Files,
    inputs: Inputs = None,
    *,
    wait: bool = False,
    watch: Watch | None = None,
    **options: Unpack[Options],
) -> Run:
    """Start a run. Wrong documents, inputs or settings raise BadInput and leave nothing behind."""
    with _new_folder(file, options) as (folder, discard):
        context, prepared = _prepare(folder, file, inputs, options, is_dry_run=False, is_waited_for=wait)
        if prepared.input_urls and not context.site.transfers.on_nodes:
            from hpcwdl.fetcher.url_check import require_urls

            require_urls(prepared.input_urls, context.site)
        run = Run(folder)

        def accept() -> None:
            begin_publishing(folder, run.info)
            discard.clear()
            _register(context)

        try:
            with run.interruptible(context.notify), fetching_here(context, prepared.transfers, watch):
                control.start(context, prepared.foreseen, accept, wait=wait, watch=watch)
        except control.NothingSubmitted:
            registry.forget(run.id)
            discard.append(folder)
            raise
    return run


def dry_run(file: Files, inputs: Inputs = None, **options: Unpack[Options]) -> list[JobScript]:
    """The arrays that `submit` would start with. Nothing is pulled, submitted or left behind."""
    with _new_folder(file, options) as (folder, _):
        context, prepared = _prepare(folder, file, inputs, options, is_dry_run=True, is_waited_for=True)
        return control.dry_run(context, prepared.foreseen)


def _paths(file: Files) -> list[Path]:
    return [Path(file)] if isinstance(file, str | os.PathLike) else [Path(each) for each in file]


def _new_id(file: Files) -> str:
    stem = next((path.stem for path in _paths(file)), "")
    return f"{plain_name(stem)[:40]}-{clock.strftime('%Y%m%d-%H%M%S')}-{unique_name()[:4]}"


@contextmanager
def _new_folder(file: Files, options: Options) -> Iterator[tuple[RunFolder, list[RunFolder]]]:
    """Make an empty run folder, and remove it again at the end unless it is taken off the list."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    path = Path(os.path.realpath(os.path.expanduser(options.get("dir") or f"hpcwdl-runs/{_new_id(file)}")))
    path = Path(name_on_nodes(str(path), _load_site(options)))
    keep_name(str(path))
    made = [folder for folder in (path, *path.parents) if not os.path.exists(folder)]
    run = RunFolder(str(path))
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise FileExistsError
        # Private, as inputs may be secrets: others read shared/. Of two given one folder, one fails here.
        os.mkdir(run.state, 0o700)
        os.mkdir(run.documents, 0o700)
    except FileExistsError:
        advice = "choose another with --dir"
        if os.path.exists(run.info):
            advice = f"continue the run in it with `hpcwdl resubmit`, or {advice} and --reuse this one"
        raise BadInput(f"{path} is not an empty folder; {advice}") from None
    except OSError as error:
        raise BadInput(
            f"cannot make the run's folder {path}: {error.strerror}; choose another with --dir"
        ) from None
    discard = [run]
    try:
        yield run, discard
    except Unreachable as error:
        raise BadInput(f"{error}; nothing was submitted, so try again later") if discard else error from None
    except UnicodeEncodeError as error:  # a run's records are JSON, which cannot hold such a name
        if not (discard and error.object.startswith("/")):
            raise
        raise BadInput(not_utf8(error.object)) from None
    finally:
        if discard:
            _remove(run, made)


def _remove(run: RunFolder, made: list[Path]) -> None:
    with log.tolerating(f"remove {run.path}", OSError):
        for entry in os.scandir(run.path):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path, ignore_errors=True)
            else:
                os.unlink(entry.path)
        for folder in made:
            folder.rmdir()


def _load_site(options: Options) -> Site:
    overrides = Overrides(
        executor=options.get("executor"),
        partition=options.get("partition"),
        account=options.get("account"),
        qos=options.get("qos"),
        reservation=options.get("reservation"),
        clusters=options.get("clusters"),
        time=read_time(options.get("time")),
    )
    return load_site(optional_path(options.get("site")), overrides)


def _prepare(
    run: RunFolder, file: Files, inputs: Inputs, options: Options, *, is_dry_run: bool, is_waited_for: bool
) -> tuple[Context, Prepared]:
    """Check the submission, and write all of the run's folder but its ledger's entries."""
    notify, site_file = options.get("notify") or ignore, optional_path(options.get("site"))
    site, max_parallel = _load_site(options), options.get("max_parallel")
    if max_parallel is not None and max_parallel < 1:
        raise BadInput("--max-parallel: must be at least 1")
    reuse = _runs_to_reuse(options.get("reuse"))
    rows, once = options.get("rows"), options.get("once")
    overwrite = options.get("overwrite", False)
    kind, submission = identify(
        Submission(
            files=_paths(file),
            assignments=options.get("assignments") or {},
            inputs=inputs if isinstance(inputs, dict) else optional_path(inputs),
            task=options.get("task"),
            rows=optional_path(rows) if rows is None or isinstance(rows, str | os.PathLike) else list(rows),
            once=(once,) if isinstance(once, str) else tuple(once or ()),
            label=options.get("label"),
            repeat=options.get("repeat"),
            partials=optional_path(options.get("partials")),
            containers=options.get("containers", True),
            imports=import_places(options.get("imports")),
        )
    )
    cromwell = workflow_options(options.get("options"), kind)
    publish, layout = publishing_place(options.get("publish"), cromwell, run, site, overwrite=overwrite)
    if ignored := cromwell.notice():
        notify(ignored)
    submission = replace(submission, default_attributes=cromwell.default_attributes)
    record_buckets(run, site.buckets)
    with for_nodes(partial(name_on_nodes, site=site)) as paths:
        prepared = front_end(kind).prepare(submission, run, site, notify)
    for notice in unmatched_tables(site, prepared.calls):
        notify(notice)
    run_id = _new_id(file) if options.get("dir") else os.path.basename(run.path)
    if layout == "calls":
        publish = f"{publish}/{prepared.name}/{run_id}"
    info = RunInfo(
        format=FORMAT,
        id=run_id,
        token=unique_name()[:8],
        name=prepared.name,
        kind=kind,
        source=str(submission.files[0].absolute()),
        folder=run.path,
        through_home=run.path != os.path.realpath(run.path),
        created=clock.time(),
        host=os.uname().nodename,
        user=os.getuid(),
        executor=_choose_executor(site, notify),
        chained=prepared.chained or publish is not None,
        totals=prepared.totals,
        containers=submission.containers,
        fail_fast=options.get("fail_fast", False),
        max_parallel=max_parallel,
        reuse=reuse,
        site_file=str(site_file.absolute()) if site_file else None,
        publish=publish and name_on_nodes(publish, site),
        overwrite=overwrite,
        publish_layout=layout,
        no_new_calls=cromwell.no_new_calls,
    )
    os.mkdir(run.ledger)
    if reuse:
        mark(run.reuse_log)
    read = record_submission(run, list(map(str, submission.files)), inputs, options, prepared.imported)
    if not is_dry_run:
        record_provenance(run, info, [*read, *filter(None, [info.site_file])], submission.assignments)
    save_environment(run, os.environ)
    write_record(run.settings, site)
    write_record(run.info, info)
    check_new_run(
        context := Context(run, notify, is_dry_run=is_dry_run),
        prepared,
        paths.values(),
        is_waited_for=is_waited_for,
    )
    return context, prepared


def _runs_to_reuse(given: PathLike | Run | Sequence[PathLike | Run] | None) -> list[str] | None:
    folders = []
    for each in [given] if isinstance(given, str | os.PathLike | Run) else given or ():
        if each == ALL_RUNS:
            index.catch_up()
            folders.append(ALL_RUNS)
        elif each:
            try:
                folders.append((each if isinstance(each, Run) else open_run(each)).path)
            except HpcwdlError as error:
                raise BadInput(f"--reuse: {error}") from None
    return list(dict.fromkeys(folders)) or None


def _choose_executor(site: Site, notify: Notify) -> Literal["slurm", "local"]:
    if site.executor:
        return site.executor
    if has_slurm(os.environ):
        return "slurm"
    notify("sbatch was not found, so this runs on the local executor")
    return "local"


def _register(context: Context) -> None:
    try:
        registry.register(context.info.id, context.run)
    except OSError as error:
        context.notify(f"`hpcwdl list` and cron will not know of this run: {error}")
