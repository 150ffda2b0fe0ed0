"""Evaluating a task's requirements and hints. From WDL 1.3 on they may differ from attempt to attempt."""

from functools import cache

from msgspec.structs import replace

from hpcwdl.containers.references import anchored
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import EarlierAttempt, Json, Shard
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.seen import NotFetched, SeenFiles
from hpcwdl.store.values import load_value
from hpcwdl.wdl.attributes import DETAILS, IMAGES, BadAttribute, Defaults, RuntimeRequest, interpret
from hpcwdl.wdl.evaluation import Evaluator
from hpcwdl.wdl.language.program import Declaration, Formula, Task
from hpcwdl.wdl.places import PlanPlace, PrivatePlace
from hpcwdl.wdl.provided_values import task_before_start
from hpcwdl.wdl.stored import ProgramCopy
from hpcwdl.wdl.url_inputs import UrlInputs

_MOST_ATTEMPTS_FORESEEN = 20


class Requirements:
    """Works out what the tasks of one program ask for."""

    def __init__(self, copy: ProgramCopy, seen: SeenFiles, urls: UrlInputs, time_unit: str | None) -> None:
        self._run, self._task, manifest = copy.run, cache(copy.task), copy.manifest()
        self._base, self._defaults = manifest.base, Defaults(manifest.default_attributes, time_unit)
        self._evaluator = Evaluator(PlanPlace(copy.run, manifest.base, seen, urls))
        self._private = Evaluator(PrivatePlace(copy.run, "", seen, urls))

    def declare(self, declarations: list[Declaration], values: dict[str, Json]) -> None:
        for declaration in declarations:
            (self._evaluator if declaration.is_input else self._private).declare([declaration], values)

    def request(self, task: Task, values: dict[str, Json], overrides: dict[str, Json]) -> RuntimeRequest:
        """Adds to `values` the declarations that this takes. Raises ShardError."""
        self.declare(task.for_runtime, values)
        runtime, hints = (
            {name: self._value(name, formula, values) for name, formula in formulas.items()}
            for formulas in _in_force(task, overrides)
        )
        try:
            asked = interpret(runtime, hints, overrides, self._defaults)
        except BadAttribute as error:
            raise ShardError(ErrorType.EVALUATION, f"{task.where_set(error.name)}: {error}") from None
        asked.images = anchored(asked.images, self._base)
        return asked

    def _value(self, name: str, formula: Formula, values: dict[str, Json]) -> Json:
        return self._evaluator.evaluate(formula, values, f"runtime attribute {name}")

    def retry_images(
        self, shard: Shard, task: Task, inputs: dict[str, Json], overrides: dict[str, Json]
    ) -> tuple[tuple[str, ...], ...]:
        """Those that its retries will name, if each is granted what it asks for."""
        found: dict[tuple[str, ...], None] = {}
        varies = any(task.varies(task.runtime[name]) for name in IMAGES if name in task.runtime)
        # A cluster fault or the site's max_retries may cause a retry that the task does not ask for.
        retries = min(max(shard.max_retries + shard.request.preemptible, 1), _MOST_ATTEMPTS_FORESEEN)
        for number in range(1, 1 + varies * retries):
            request, image = shard.request, next((names[0] for names in shard.images), None)
            previous = EarlierAttempt(
                request.cpu or 1, request.memory or 0, (), image, request.disks, shard.max_retries
            )
            values = inputs | {"task": task_before_start(task, shard.key, number, previous)}
            try:
                shard = _asking(shard, self.request(task, values, overrides))
            except NotFetched:
                raise
            except ShardError:
                break  # it matters only if that attempt is made
            found |= dict.fromkeys(shard.images)
        return tuple(found)

    def for_attempt(
        self, shard: Shard, number: int, previous: EarlierAttempt | None
    ) -> tuple[Shard, set[str]]:
        """The shard as it asks for a later attempt, and which of "memory" and "time" its author computes.

        Cluster faults and `resubmit` take a task beyond its `max_retries`, where its author's list of sizes
        may have ended. It then repeats its last foreseen attempt. Raises ShardError.
        """
        try:
            return self._as_attempt(shard, number, previous)
        except ShardError:
            last = self._as_attempt(shard, 0, None)[0].max_retries
            if number <= last:
                raise
            return self._as_attempt(shard, last, previous if last else None)

    def _as_attempt(
        self, shard: Shard, number: int, previous: EarlierAttempt | None
    ) -> tuple[Shard, set[str]]:
        task, overrides = self._task(shard.task), shard.details.get("overrides", {})
        given = shard.inputs | shard.details.get("declared", {})
        values = {d.name: load_value(self._run, given[d.name]) for d in task.for_runtime if d.name in given}
        values["task"] = task_before_start(task, shard.key, number, previous)
        revised = _asking(shard, self.request(task, values, overrides))
        runtime, hints = (
            {name: self._value(name, each, values) for name, each in formulas.items() if task.varies(each)}
            for formulas in _in_force(task, overrides)
        )
        varying, overridden = interpret(runtime, hints, {}).request, interpret({}, {}, overrides).request
        computed = {
            name for name in ("memory", "time") if getattr(varying, name) and not getattr(overridden, name)
        }
        return replace(revised, previous=previous, details=revised.details | {"attempt": number}), computed


def open_requirements(run: RunFolder, task_id: str, time_unit: str | None) -> Requirements:
    copy, seen = ProgramCopy.of_task(run, task_id), SeenFiles(run)
    return Requirements(copy, seen, UrlInputs(run, seen), time_unit)


def _in_force(task: Task, overrides: dict[str, Json]) -> list[dict[str, Formula]]:
    """Its runtime attributes and its hints, without those that the user has set."""
    return [
        {name: formula for name, formula in formulas.items() if f"{section}.{name}" not in overrides}
        for section, formulas in (("runtime", task.runtime), ("hints", task.hints))
    ]


def _asking(shard: Shard, asked: RuntimeRequest) -> Shard:
    kept = {name: value for name, value in shard.details.items() if name not in DETAILS}
    return replace(
        shard,
        request=asked.request,
        images=asked.images,
        max_retries=asked.max_retries,
        hints=asked.hints,
        details=kept | asked.details,
    )
