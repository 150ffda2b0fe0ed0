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
from hpcwdl.tes.description import TesDescriber
from hpcwdl.tes.effects import ExecutorEffects
from hpcwdl.tes.places import declared_path
from hpcwdl.tes.secrets import secrets_in_contents, secrets_of
from hpcwdl.tes.staging import StagedPaths, is_device
from hpcwdl.tes.task import JobLog, TesExecutor, TesInput, TesOutput, TesTask
from hpcwdl.tes.url_inputs import fetched_url
from hpcwdl.transfer.urls import is_url

if TYPE_CHECKING:
    from hpcwdl.tes.delivery import CopyOut

_COPIED_TAIL_BYTES = 64 * 1024
NESTED_IMAGES = "HPCWDL_IMAGES"  # for an executor that starts containers: a JSON map of names to local copies


class TesRunner:
    """Carries out TES tasks, which dsub's rows and Tibanna's jobs also become."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._describer = TesDescriber(run)

    def run(self, attempt: Attempt) -> None:
        with _failing_as(ErrorType.INPUT):
            task = self._describer.task(attempt.shard)
        trial_downloads = None
        if attempt.shard.details.get("deliver") is False:  # `hpcwdl debug`, which must not change the run
            outputs = [replace(output, url=None) for output in task.outputs]
            task = replace(task, outputs=outputs, job_log=None, manifest=None, root=None)
            trial_downloads = f"{attempt.folder.path}/downloads"
        secrets = secrets_of(task) + secrets_in_contents(task)
        with keeping_private(attempt.folder, secrets), _sending_job_log(task.job_log, attempt):
            if attempt.images and not (task.images() or task.manifest):  # the site file names an image
                named = attempt.images[0].reference
                task.executors = [replace(executor, image=named) for executor in task.executors]
            with _failing_as(ErrorType.INPUT):
                sources = [self._input_source(entry, trial_downloads) for entry in task.inputs]
            learnt = LearntEffects(self._run, attempt)
            while not self._run_once(task, sources, attempt, learnt):
                continue

    def forget(self) -> None:
        """Do nothing: all that is kept is the batch's template, which every shard needs."""

    def _run_once(
        self, task: TesTask, sources: list[str | None], attempt: Attempt, learnt: LearntEffects
    ) -> bool:
        """Stage, run and deliver. False if the executors need other staging, and must run again."""
        images = dict(zip(task.images(), attempt.images, strict=False))
        contained = [executor.image in images for executor in task.executors]
        with _failing_as(ErrorType.INPUT):
            executor_effects = ExecutorEffects(task, sources, learnt)
            work = _emptied(task.root) if task.root else attempt.folder.work
            stage = StagedPaths(task, work, attempt, executor_effects.effects())
            stage.add_inputs(task.inputs, sources, on_host=not any(contained))
        try:
            with closing(stage.watch_originals(self._run.path, on_host=not all(contained))) as originals:
                failure = _run_executors(task, images, stage, attempt, originals)
            wanted = originals.wanted
            if (task.inputs or task.outputs) and task.executors:
                found = executor_effects.refusals(
                    stage, LogSearch(attempt.folder), wanted, failed=bool(failure)
                )
                if attempt.shard.staging:  # the site file fixes how inputs are staged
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

    def _input_source(self, entry: TesInput, trial_downloads: str | None) -> str | None:
        """Where an input is on the host, or None if it has `content` or does not exist."""
        if entry.content or not entry.url:
            return entry.path if entry.content is None and os.path.exists(entry.path) else None
        if is_url(entry.url):
            from hpcwdl.transfer.fetch import fetch

            return fetch(fetched_url(entry), self._run.downloads, entry.profile, trial_downloads)
        if really_missing([entry.url]):
            raise ShardError(
                ErrorType.INPUT, f"the input {entry.url} does not exist{absence_hint(entry.url)}"
            )
        return entry.url

    def _deliver(
        self, task: TesTask, stage: StagedPaths, attempt: Attempt, copy_out: "CopyOut | None"
    ) -> None:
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
            outages.with_retries(stage.link_inputs)


def _emptied(folder: str) -> str:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)
    return folder


def _run_executors(
    task: TesTask, images: dict[str, Image], stage: StagedPaths, attempt: Attempt, originals: Originals
) -> ShardError | None:
    """Run the executors in order, up to the first that fails. Returns its failure."""
    for position, executor in enumerate(task.executors):
        with _failing_as(ErrorType.INPUT):
            command = _command(task, executor, images, stage, attempt)
        command.must_stop = originals.is_write_waiting
        code = _execute(command, attempt)
        if (code and not executor.ignore_error) or originals.wanted:
            which = f"executors[{position}] " if len(task.executors) > 1 else ""
            return ShardError(ErrorType.COMMAND_FAILED, f"{which}exited with code {code}")
    return None


def _copy_out(attempt: Attempt, stage: StagedPaths, image: Image, path: str, copy: str) -> None:
    """Copy what a path leads to inside the container to `copy`, which the host can see."""
    argv = ["sh", "-c", 'cp -RL -- "$0" "$1" || rm -rf -- "$1"', path, copy]
    mounts, reads = stage.container_mounts()
    log = attempt.folder.stderr
    attempt.execute(
        Command(argv, log, log, workdir="/", image=image, reads=reads, mounts=mounts, follows_up=True)
    )
    stage.link_inputs()


def _command(
    task: TesTask, executor: TesExecutor, images: dict[str, Image], stage: StagedPaths, attempt: Attempt
) -> Command:
    command = Command(
        executor.command,
        stdout=_output_stream(executor.stdout, attempt.folder.stdout, stage, attempt),
        stderr=_output_stream(executor.stderr, attempt.folder.stderr, stage, attempt),
        stdin=_stdin(executor.stdin, stage),
        workdir=executor.workdir,
        env=executor.env,
        image=images.get(executor.image or ""),
    )
    workdir = None if executor.workdir in (None, "/") else declared_path(executor.workdir or "")
    # A folder of ours in place of one that the image or the host has could hide a program.
    if workdir and (stage.covers(workdir) or not (command.image or os.path.isdir(workdir))):
        stage.add_folder(workdir)
        if not command.image:
            command.workdir = stage.host_path(workdir)
    if command.image:
        # A container without mounts can serve the next shard too.
        if len(task.executors) > 1 or not stage.has_only_streams_of(executor):
            command.mounts, command.reads = stage.container_mounts()
        return command
    stage.link_inputs()
    command.argv = [stage.rewrite(argument) for argument in executor.command]
    command.env = {name: stage.rewrite(value) for name, value in executor.env.items()}
    command.modules = task.modules
    if task.nested_images:
        paths = {name: image.path for name, image in images.items()}
        command.env[NESTED_IMAGES] = msgspec.json.encode(paths).decode()
    return command


def _output_stream(path: str | None, log: str, stage: StagedPaths, attempt: Attempt) -> str:
    """The file on the host that an executor's stdout or stderr goes to."""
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


def _stdin(path: str | None, stage: StagedPaths) -> str | None:
    if path is None or is_device(path):
        return None
    source = stage.host_path(path) if stage.covers(declared_path(path)) else path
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
            _copy_tail(command.stderr, folder.stderr)
        if command.stdout not in (folder.stdout, folder.stderr, os.devnull, command.stderr):
            _copy_tail(command.stdout, folder.stdout)


def _copy_tail(redirected: str, log: str) -> None:
    """Append the end of a redirected stream to the shard's log, from which failures are explained."""
    with suppress(OSError):
        if tail := read_bytes(redirected, max(0, os.path.getsize(redirected) - _COPIED_TAIL_BYTES)):
            with open(log, "ab") as stream:
                stream.write(tail)


@contextmanager
def _failing_as(error_type: ErrorType) -> Iterator[None]:
    """Turn an error in the block into a ShardError of this type."""
    try:
        yield
    except ShardError:
        raise
    except (HpcwdlError, OSError, ValueError) as error:
        outages.reraise_outage(error)
        raise ShardError(error_type, str(error)) from None


@contextmanager
def _sending_job_log(job_log: JobLog | None, attempt: Attempt) -> Iterator[None]:
    """For a Tibanna job, send the records of its start and its end around the block."""
    if job_log is None:
        yield
        return
    from hpcwdl.tes.job_log import now, record_end, record_start

    logs = [attempt.folder.stdout, attempt.folder.stderr]
    facts = {"start_time": now()} if job_log.opens else {}
    facts |= {"node": attempt.allocation.node, "folder": attempt.folder.path}
    if job_log.opens:
        with _failing_as(ErrorType.OUTPUT):
            record_start(job_log)
    try:
        yield
    except ShardError as error:
        with suppress(HpcwdlError, OSError):  # the job's own failure matters more
            record_end(job_log, logs, facts, str(error))
        raise
    if job_log.closes:
        with _failing_as(ErrorType.OUTPUT):
            facts |= {"Output files": attempt.outputs.get("outputs", [])}
            outages.with_retries(record_end, job_log, logs, facts, None)
