"""Carrying out one TES task on a node: stage, run the executors in order, deliver."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from hpcwdl.attempt import Attempt, Command
from hpcwdl.errors import ErrorType, HpcwdlError, ShardError
from hpcwdl.model import Image
from hpcwdl.privacy import keeping_private
from hpcwdl.staging.originals import Originals
from hpcwdl.staging.restarts import LearntEffects, LogSearch
from hpcwdl.store import outages
from hpcwdl.store.files import absence_hint, read_bytes
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.visibility import really_missing
from hpcwdl.tes.description import Describer
from hpcwdl.tes.effects import ExecutorEffects
from hpcwdl.tes.places import declared_path
from hpcwdl.tes.secrets import secrets_of, written_variables
from hpcwdl.tes.staging import Stage, is_device
from hpcwdl.tes.task import JobLog, TesExecutor, TesInput, TesOutput, TesTask
from hpcwdl.tes.url_inputs import fetched_url
from hpcwdl.transfer.urls import is_url

if TYPE_CHECKING:
    from hpcwdl.tes.links import CopyOut

ECHOED_BYTES = 64 * 1024
NESTED_IMAGES = "HPCWDL_IMAGES"  # for an executor that starts containers: a JSON map of names to local copies


class Runner:
    """Carries out TES tasks, which dsub's rows and Tibanna's jobs also become."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._describer = Describer(run)

    def run(self, attempt: Attempt) -> None:
        with _failing_as(ErrorType.INPUT):
            task = self._describer.task(attempt.shard)
        aside = None
        if attempt.shard.details.get("deliver") is False:  # a trial by hand, which leaves the run alone
            outputs = [replace(output, url=None) for output in task.outputs]
            task = replace(task, outputs=outputs, logbook=None, manifest=None, root=None)
            aside = f"{attempt.folder.path}/downloads"
        secrets = secrets_of(task) + written_variables(task)
        with keeping_private(attempt.folder, secrets), _logged(task.logbook, attempt):
            if attempt.images and not (task.images() or task.manifest):  # the site has named one
                named = attempt.images[0].reference
                task.executors = [replace(executor, image=named) for executor in task.executors]
            with _failing_as(ErrorType.INPUT):
                sources = [self._source(entry, aside) for entry in task.inputs]
            learnt = LearntEffects(self._run, attempt)
            while not self._try(task, sources, attempt, learnt):
                continue

    def forget(self) -> None:
        """It keeps only the batch's template, which every shard needs."""

    def _try(self, task: TesTask, sources: list[str | None], attempt: Attempt, learnt: LearntEffects) -> bool:
        """False if the executors turned out to need other staging, and are to run again."""
        images = dict(zip(task.images(), attempt.images, strict=False))
        contained = [executor.image in images for executor in task.executors]
        with _failing_as(ErrorType.INPUT):
            uses = ExecutorEffects(task, sources, learnt)
            work = _emptied(task.root) if task.root else attempt.folder.work
            stage = Stage(task, work, attempt, uses.effects())
            stage.bring_in(task.inputs, sources, on_host=not any(contained))
        try:
            with closing(stage.watch_originals(self._run.path, on_host=not all(contained))) as originals:
                failure = _run_executors(task, images, stage, attempt, originals)
            wanted = originals.wanted
            if (task.inputs or task.outputs) and task.executors:
                found = uses.refusals(stage, LogSearch(attempt.folder), wanted, failed=bool(failure))
                if attempt.shard.staging:  # the site has chosen, for the inputs
                    found = {key: effect for key, effect in found.items() if not key.startswith("input")}
                if learnt.start_over(found):
                    return False
            if failure := Originals.refusal(wanted) if wanted else failure:
                raise failure
            learnt.keep()
            copy_out = None
            if contained and all(contained):
                copy_out = partial(_copy_out, attempt, stage, images[task.executors[-1].image or ""])
            with _failing_as(ErrorType.OUTPUT):
                self._deliver(task, stage, attempt, copy_out)
        finally:
            if not task.root:
                stage.drop_copies(keep=attempt.output_paths)
        return True

    def _source(self, entry: TesInput, aside: str | None) -> str | None:
        if entry.content or not entry.url:
            return entry.path if entry.content is None and os.path.exists(entry.path) else None
        if is_url(entry.url):
            from hpcwdl.transfer.fetch import fetch

            return fetch(fetched_url(entry), self._run.downloads, entry.profile, aside)
        if really_missing([entry.url]):
            raise ShardError(
                ErrorType.INPUT, f"the input {entry.url} does not exist{absence_hint(entry.url)}"
            )
        return entry.url

    def _deliver(self, task: TesTask, stage: Stage, attempt: Attempt, copy_out: "CopyOut | None") -> None:
        if task.manifest:
            manifest = outages.with_retries(read_bytes, stage.host_path(task.manifest))
            listed = msgspec.json.decode(manifest, type=list[TesOutput] | str)
            if isinstance(listed, str):
                raise ShardError(ErrorType.OUTPUT, listed)
            task.outputs += listed
        if task.outputs:
            from hpcwdl.tes.delivery import deliver_outputs

            deliver_outputs(task, stage, attempt, self._run, copy_out)
        if task.root:
            outages.with_retries(stage.for_host)


def _emptied(folder: str) -> str:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)
    return folder


def _run_executors(
    task: TesTask, images: dict[str, Image], stage: Stage, attempt: Attempt, originals: Originals
) -> ShardError | None:
    """Gives the failure of the one that ended them."""
    for position, executor in enumerate(task.executors):
        with _failing_as(ErrorType.INPUT):
            command = _command(task, executor, images, stage, attempt)
        command.must_stop = originals.is_write_waiting
        code = _execute(command, attempt)
        if (code and not executor.ignore_error) or originals.wanted:
            which = f"executors[{position}] " if len(task.executors) > 1 else ""
            return ShardError(ErrorType.COMMAND_FAILED, f"{which}exited with code {code}")
    return None


def _copy_out(attempt: Attempt, stage: Stage, image: Image, path: str, copy: str) -> None:
    argv = ["sh", "-c", 'cp -RL -- "$0" "$1" || rm -rf -- "$1"', path, copy]
    mounts, reads = stage.for_container()
    log = attempt.folder.stderr
    attempt.execute(
        Command(argv, log, log, workdir="/", image=image, reads=reads, mounts=mounts, follows_up=True)
    )
    stage.for_host()


def _command(
    task: TesTask, executor: TesExecutor, images: dict[str, Image], stage: Stage, attempt: Attempt
) -> Command:
    command = Command(
        executor.command,
        stdout=_stream(executor.stdout, attempt.folder.stdout, stage, attempt),
        stderr=_stream(executor.stderr, attempt.folder.stderr, stage, attempt),
        stdin=_stdin(executor.stdin, stage),
        workdir=executor.workdir,
        env=executor.env,
        image=images.get(executor.image or ""),
    )
    workdir = None if executor.workdir in (None, "/") else declared_path(executor.workdir or "")
    # A folder of ours in place of one that the image or the host has could hide a program.
    if workdir and (stage.holds(workdir) or not (command.image or os.path.isdir(workdir))):
        stage.add_folder(workdir)
        if not command.image:
            command.workdir = stage.host_path(workdir)
    if command.image:
        # A container without mounts can serve the next shard too.
        if len(task.executors) > 1 or not stage.is_all_streams(executor):
            command.mounts, command.reads = stage.for_container()
        return command
    stage.for_host()
    command.argv = [stage.rewrite(argument) for argument in executor.command]
    command.env = {name: stage.rewrite(value) for name, value in executor.env.items()}
    command.modules = task.modules
    if task.nested_images:
        paths = {name: image.path for name, image in images.items()}
        command.env[NESTED_IMAGES] = msgspec.json.encode(paths).decode()
    return command


def _stream(path: str | None, log: str, stage: Stage, attempt: Attempt) -> str:
    if path is None:
        return log
    if is_device(path):
        return {"/dev/stdout": attempt.folder.stdout, "/dev/stderr": attempt.folder.stderr}.get(path, path)
    target = stage.work + declared_path(path)
    outages.make_folders(os.path.dirname(target))
    if os.path.islink(target):  # an earlier executor may have pointed it at an input
        os.unlink(target)
    open(target, "wb").close()
    return target


def _stdin(path: str | None, stage: Stage) -> str | None:
    if path is None or is_device(path):
        return None
    source = stage.host_path(path) if stage.holds(declared_path(path)) else path
    if not os.path.isfile(source):
        raise ShardError(
            ErrorType.INPUT, f"stdin {path} is neither an input nor a file that an executor wrote"
        )
    return source


def _execute(command: Command, attempt: Attempt) -> int:
    folder = attempt.folder
    try:
        return attempt.execute(command)
    finally:
        if command.stderr not in (folder.stdout, folder.stderr, os.devnull):
            _echo(command.stderr, folder.stderr)
        if command.stdout not in (folder.stdout, folder.stderr, os.devnull, command.stderr):
            _echo(command.stdout, folder.stdout)


def _echo(redirected: str, log: str) -> None:
    """The end of a redirected stream also goes to the shard's log, where failures are explained from."""
    with suppress(OSError):
        if tail := read_bytes(redirected, max(0, os.path.getsize(redirected) - ECHOED_BYTES)):
            with open(log, "ab") as stream:
                stream.write(tail)


@contextmanager
def _failing_as(error_type: ErrorType) -> Iterator[None]:
    try:
        yield
    except ShardError:
        raise
    except (HpcwdlError, OSError, ValueError) as error:
        outages.reraise_outage(error)
        raise ShardError(error_type, str(error)) from None


@contextmanager
def _logged(book: JobLog | None, attempt: Attempt) -> Iterator[None]:
    if book is None:
        yield
        return
    from hpcwdl.tes import job_log

    logs = [attempt.folder.stdout, attempt.folder.stderr]
    facts = {"start_time": job_log.now()} if book.opens else {}
    facts |= {"node": attempt.allocation.node, "folder": attempt.folder.path}
    if book.opens:
        with _failing_as(ErrorType.OUTPUT):
            job_log.record_start(book)
    try:
        yield
    except ShardError as error:
        with suppress(HpcwdlError, OSError):  # the job's own failure matters more
            job_log.record_end(book, logs, facts, str(error))
        raise
    if book.closes:
        with _failing_as(ErrorType.OUTPUT):
            facts |= {"Output files": attempt.outputs.get("outputs", [])}
            outages.with_retries(job_log.record_end, book, logs, facts, None)
