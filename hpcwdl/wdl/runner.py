"""Carrying out one shard of a WDL task, on the node."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from msgspec import Struct

from hpcwdl.attempt import Attempt, Command, Mount
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Json, Shard
from hpcwdl.recent import Recent
from hpcwdl.staging.effects import Effects
from hpcwdl.staging.originals import Originals
from hpcwdl.staging.restarts import LearntEffects
from hpcwdl.staging.staged_files import MOST_STAGED
from hpcwdl.store import outages
from hpcwdl.store.companions import Companions
from hpcwdl.store.files import absence_hint
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.values import map_references, reference, stored_value
from hpcwdl.store.visibility import refresh_way_to
from hpcwdl.wdl.evaluation import Evaluator
from hpcwdl.wdl.language.conversion import as_text, converter
from hpcwdl.wdl.language.program import Declaration, Task
from hpcwdl.wdl.language.types import Kind, paths_in
from hpcwdl.wdl.outputs import OutputPlace
from hpcwdl.wdl.places import CommandPlace
from hpcwdl.wdl.provided_values import provide
from hpcwdl.wdl.staged_inputs import StagedInputs
from hpcwdl.wdl.stored import load_task

_TERRA_FOLDERS = re.compile(r"(?:/mnt/disks)?/cromwell_root\b")  # the working folder there


class LoadedInput(Struct):
    """The value of an input, and the files in it."""

    value: Json
    paths: list[str]


class WdlRunner:
    """Evaluates a task's command, runs it on inputs of its own, and evaluates its outputs."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._tasks: dict[str, Task] = {}
        self._large: dict[tuple[str | None, Declaration], LoadedInput] = {}
        self._stored: Recent[str, Json] = Recent(lambda name: stored_value(run, name))
        self._companions = Companions()
        self._idle_place = CommandPlace(run, ShardFolder(run.path))
        self._evaluator = Evaluator(self._idle_place)

    def run(self, attempt: Attempt) -> None:
        task = self._task(attempt.shard)
        learnt = LearntEffects(self._run, attempt)
        while not self._try(task, attempt, learnt):
            continue

    def forget(self) -> None:
        self._large.clear()
        self._stored = Recent(lambda name: stored_value(self._run, name))
        self._companions.forget()

    def _try(self, task: Task, attempt: Attempt, learnt: LearntEffects) -> bool:
        """False if the command turned out to need other staging, and is to run again."""
        script, command, own, values = self._prepare(task, attempt, learnt)
        try:
            with _written(attempt.folder.command, script):
                code, wanted = _execute(command, own, attempt)
            if learnt.start_over(outages.with_retries(own.refusals, code, wanted)):
                return False
            if wanted:
                raise Originals.refusal(wanted)
            _require_success(code, attempt)
            learnt.keep()
            outages.with_retries(
                self._collect, task, attempt, command, values | provide(task, attempt, code), own
            )
            return True
        finally:
            if own.has_files:
                outages.with_retries(own.tidy, attempt.output_paths)
            self._evaluator.move_to(self._idle_place)  # lets go of the inputs

    def _prepare(
        self, task: Task, attempt: Attempt, learnt: LearntEffects
    ) -> tuple[str, Command, StagedInputs, dict[str, Json]]:
        """The script, the command that runs it, its inputs, and the values that the outputs will need."""
        inputs, folder = self._inputs(task, attempt.shard), attempt.folder
        paths = {name: given.paths for name, given in inputs.items()}
        own = StagedInputs(self._run, attempt, paths, learnt, self._companions)
        self._evaluator.move_to(CommandPlace(self._run, folder, own.original))
        values, script, effects = self._evaluate(task, attempt, inputs, own)
        if own.has_files and own.adapt(effects):
            values, script, effects = self._evaluate(task, attempt, inputs, own)
        if own.has_files:
            own.make(effects, script)
        reads = own.reads() if attempt.images else []
        for declaration in task.declarations:
            if declaration.name not in inputs:
                made = map(own.original, paths_in(values[declaration.name], declaration.type))
                reads += [path for path in made if not path.startswith(folder.path) and os.path.exists(path)]
        mounts = _volumes(attempt, reads)
        if attempt.images:
            text = " ".join(
                [script, *(str(output.formula.expr) for output in task.outputs if output.formula)]
            )
            named = set(_TERRA_FOLDERS.findall(text) if "/cromwell_root" in text else ())
            named -= {mount.target for mount in mounts}
            mounts += [Mount(folder.work, path, writable=True, as_link=True) for path in sorted(named)]
        command = Command(
            argv=["bash", folder.command],
            stdout=folder.stdout,
            stderr=folder.stderr,
            workdir=folder.work,
            env=_environment(task, attempt, values),
            image=attempt.images[0] if attempt.images else None,
            reads=reads,
            mounts=mounts,
            modules=attempt.shard.details.get("modules", ()),
        )
        needed = {name for output in task.outputs if output.formula for name in output.formula.needs}
        return script, command, own, {name: values[name] for name in needed & values.keys()}

    def _evaluate(
        self, task: Task, attempt: Attempt, inputs: dict[str, LoadedInput], own: StagedInputs
    ) -> tuple[dict[str, Json], str, Effects]:
        """The declarations' values, the command's text, and what that will do to files."""
        values = provide(task, attempt, None)
        for declaration in (d for d in task.declarations if d.name in inputs):
            name, value = declaration.name, inputs[declaration.name].value
            if own.is_staged(name):
                values[name] = converter(declaration.type, own.places(name))(value)
            elif name in attempt.shard.inputs or not (own.has_files and _is_derived_path(declaration, value)):
                values[name] = value
        self._evaluator.declare(task.declarations, values)
        script = self._evaluator.evaluate(task.command, values, "command")
        if not own.has_files:
            return values, script, Effects()
        from hpcwdl.staging.prediction import predict_effects

        env = _environment(task, attempt, values)
        return values, script, predict_effects(["bash", "-c", script], env, attempt.folder.work, own.text_of)

    def _task(self, shard: Shard) -> Task:
        if shard.task not in self._tasks:
            self._tasks[shard.task] = load_task(self._run, shard.task)
        return self._tasks[shard.task]

    def _inputs(self, task: Task, shard: Shard) -> dict[str, LoadedInput]:
        given = shard.inputs | shard.details.get("declared", {})
        # Only the last shard's large values are kept, since the next may well take the same.
        earlier, self._large, inputs = self._large, {}, {}
        for declaration in (d for d in task.declarations if d.name in given):
            key = reference(given[declaration.name]), declaration
            if not (key[0] and key in earlier):
                found = {
                    path for (_, its), one in earlier.items() if its is declaration for path in one.paths
                }
                value = map_references(self._run, given[declaration.name], self._stored)
                earlier[key] = _checked(declaration, value, found)
            inputs[declaration.name] = earlier[key]
            if key[0] or len(earlier[key].paths) > MOST_STAGED:
                self._large[key] = earlier[key]
        self._stored.forget_unused()
        return inputs

    def _collect(
        self, task: Task, attempt: Attempt, command: Command, known: dict[str, Json], own: StagedInputs
    ) -> None:
        self._evaluator.move_to(OutputPlace(self._run, attempt, command.mounts, own.original))
        values, attempt.output_paths = dict(known), []
        for output in task.outputs:
            assert output.formula
            value = self._evaluator.evaluate(
                output.formula, values, f"output {output.written_name}", is_output=True
            )
            values[output.name] = value
            value = attempt.outputs[output.written_name] = own.as_output(value)
            if output.type.holds_paths:
                attempt.output_paths += [
                    path for path in paths_in(value, output.type) if path.startswith("/")
                ]


def _is_derived_path(declaration: Declaration, value: Json) -> bool:
    """The plan works out some private strings, and they would name an original and not its staged path."""
    return declaration.type.kind is Kind.STRING and isinstance(value, str) and "/" in value


def _environment(task: Task, attempt: Attempt, values: dict[str, Json]) -> dict[str, str]:
    declared = {d.name: as_text(values[d.name]) for d in task.declarations if d.is_env}
    return {**attempt.shard.details.get("env", {}), **declared}


@contextmanager
def _written(path: str, script: str) -> Iterator[None]:
    """The file stays open while bash reads it, so that an NFS server is told of one close and not of two."""
    content = memoryview(script.encode(errors="surrogateescape"))
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        while content:
            content = content[os.write(file, content) :]
        os.close(os.dup(file))  # which sends what was written, and reports a full disk
        yield
    finally:
        with suppress(OSError):  # any error in writing it has been raised
            os.close(file)


def _execute(command: Command, own: StagedInputs, attempt: Attempt) -> tuple[int, list[str]]:
    """The exit code, and the originals that the command was stopped from writing to."""
    if command.image or not own.has_files:
        return attempt.execute(command), []
    with closing(own.watch_originals()) as originals:
        command.must_stop = originals.is_write_waiting
        return attempt.execute(command), originals.wanted


def _checked(declaration: Declaration, value: Json, found: set[str]) -> LoadedInput:
    """Raises ShardError where an input file is missing. Those in `found` were there for the last shard."""
    paths = []
    for path in paths_in(value, declaration.type):
        try:
            if not path.startswith("/"):
                raise FileNotFoundError(0, "No such file or directory")
            if path not in found and not outages.exists(path):
                # It may be new, as after a repair. A private declaration mostly names no file yet.
                refresh_way_to([path] * declaration.is_input)
                os.stat(path)
            paths.append(path)
        except OSError as error:
            outages.reraise_outage(error)
            if declaration.is_input:  # a private declaration may name what the command will make
                raise ShardError(
                    ErrorType.INPUT, f"input {declaration.name}: {path}: {error.strerror}{absence_hint(path)}"
                ) from None
    return LoadedInput(value, paths)


def _volumes(attempt: Attempt, reads: list[str]) -> list[Mount]:
    """In a container, an empty folder at each mount point of `disks` that hides none of the task's files."""
    mounts = []
    for number, (point, _) in enumerate(attempt.shard.request.disks if attempt.images else ()):
        within = point.rstrip("/") + "/"
        if not any(f"{path}/".startswith(within) for path in (attempt.folder.path, attempt.tmpdir, *reads)):
            os.mkdir(source := f"{attempt.folder.path}/disk{number}")
            mounts.append(Mount(source, os.path.normpath(point), writable=True))
    return mounts


def _require_success(code: int, attempt: Attempt) -> None:
    details = attempt.shard.details
    accepted = details.get("return_codes", [0])
    if accepted != "*" and code not in accepted:
        expected = "" if accepted == [0] else f", but its return codes are {', '.join(map(str, accepted))}"
        raise ShardError(ErrorType.COMMAND_FAILED, f"exited with code {code}{expected}")
    if details.get("fail_on_stderr") and outages.with_retries(os.path.getsize, attempt.folder.stderr):
        raise ShardError(ErrorType.COMMAND_FAILED, "wrote to stderr, and the task sets failOnStderr")
