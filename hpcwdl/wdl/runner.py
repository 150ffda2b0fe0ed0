"""Carrying out one shard of a WDL task, on the node."""

import os

from msgspec import Struct

from hpcwdl.attempt import Attempt, Command, Mount
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Json, Shard
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.values import reference, unstow
from hpcwdl.wdl.evaluation import Evaluator
from hpcwdl.wdl.language.types import holds_paths, paths_in
from hpcwdl.wdl.language.values import as_text
from hpcwdl.wdl.outputs import OutputPlace
from hpcwdl.wdl.places import CommandPlace
from hpcwdl.wdl.program import Declaration, Task
from hpcwdl.wdl.reflection import provide
from hpcwdl.wdl.stored import load_task


class Input(Struct):
    """The value of an input, and the files in it."""

    value: Json
    paths: list[str]


class Runner:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._tasks: dict[str, Task] = {}
        self._large: dict[tuple[str | None, Declaration], Input] = {}
        self._evaluator = Evaluator(CommandPlace(run, ShardFolder(run.path)))

    def run(self, attempt: Attempt) -> None:
        task = self._task(attempt.shard)
        inputs = self._inputs(task, attempt.shard)
        values = {name: given.value for name, given in inputs.items()} | provide(task, attempt, None)
        self._evaluator.place = CommandPlace(self._run, attempt.folder)
        self._evaluator.declare(task.declarations, values)
        command = self._command(task, attempt, inputs, values)
        code = attempt.execute(command)
        _judge(code, attempt)
        self._evaluator.place = OutputPlace(self._run, attempt, code, command.mounts)
        self._collect(task, attempt, values | provide(task, attempt, code))

    def _task(self, shard: Shard) -> Task:
        if shard.task not in self._tasks:
            self._tasks[shard.task] = load_task(self._run, shard.task)
        return self._tasks[shard.task]

    def _inputs(self, task: Task, shard: Shard) -> dict[str, Input]:
        given = shard.inputs | shard.details.get("declared", {})
        # Only the last shard's large values are kept, since the next may well take the same.
        earlier, self._large, inputs = self._large, {}, {}
        for declaration in (d for d in task.declarations if d.name in given):
            key = reference(given[declaration.name]), declaration
            inputs[declaration.name] = earlier.get(key) or _checked(
                declaration, unstow(self._run, given[declaration.name])
            )
            if key[0]:
                self._large[key] = inputs[declaration.name]
        return inputs

    def _command(
        self, task: Task, attempt: Attempt, inputs: dict[str, Input], values: dict[str, Json]
    ) -> Command:
        folder = attempt.folder
        script = self._evaluator.evaluate(task.command, values, "command")
        with open(folder.command, "wb") as stream:
            stream.write(script.encode(errors="surrogateescape"))
        reads = [path for given in inputs.values() for path in given.paths]
        for declaration in task.declarations:
            if declaration.name not in inputs:
                paths = paths_in(values[declaration.name], declaration.type)
                reads += [path for path in paths if not path.startswith(folder.path) and os.path.exists(path)]
        return Command(
            argv=["bash", folder.command],
            stdout=folder.stdout,
            stderr=folder.stderr,
            workdir=folder.work,
            env=attempt.shard.details.get("env", {})
            | {d.name: as_text(values[d.name]) for d in task.declarations if d.is_env},
            image=attempt.images[0] if attempt.images else None,
            reads=reads,
            mounts=_volumes(attempt, reads),
            modules=attempt.shard.details.get("modules", ()),
        )

    def _collect(self, task: Task, attempt: Attempt, values: dict[str, Json]) -> None:
        for output in task.outputs:
            assert output.formula
            value = self._evaluator.evaluate(
                output.formula, values, f"output {output.label}", check_paths=True
            )
            values[output.name] = attempt.outputs[output.label] = value
            if holds_paths(output.type):
                attempt.output_paths += [
                    path for path in paths_in(value, output.type) if path.startswith("/")
                ]


def _checked(declaration: Declaration, value: Json) -> Input:
    """Raises ShardError where an input file is missing."""
    paths = []
    for path in paths_in(value, declaration.type):
        try:
            if not path.startswith("/"):
                raise FileNotFoundError(0, "No such file or directory")
            os.stat(path)
            paths.append(path)
        except OSError as error:
            if declaration.is_input:  # a private declaration may name what the command will make
                raise ShardError(
                    ErrorType.INPUT, f"input {declaration.name}: {path}: {error.strerror}"
                ) from None
    return Input(value, paths)


def _volumes(attempt: Attempt, reads: list[str]) -> list[Mount]:
    """In a container, an empty folder at each mount point of `disks` that hides none of the task's files."""
    mounts = []
    for number, (point, _) in enumerate(attempt.shard.request.disks if attempt.images else ()):
        within = point.rstrip("/") + "/"
        if not any(f"{path}/".startswith(within) for path in (attempt.folder.path, attempt.tmpdir, *reads)):
            os.mkdir(source := f"{attempt.folder.path}/disk{number}")
            mounts.append(Mount(source, os.path.normpath(point), writable=True))
    return mounts


def _judge(code: int, attempt: Attempt) -> None:
    details = attempt.shard.details
    accepted = details.get("return_codes", [0])
    if accepted != "*" and code not in accepted:
        expected = "" if accepted == [0] else f", but its return codes are {', '.join(map(str, accepted))}"
        raise ShardError(ErrorType.COMMAND_FAILED, f"exited with code {code}{expected}")
    if details.get("fail_on_stderr") and os.path.getsize(attempt.folder.stderr):
        raise ShardError(ErrorType.COMMAND_FAILED, "wrote to stderr, and the task sets failOnStderr")
