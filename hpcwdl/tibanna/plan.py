"""The plan of a run's Tibanna jobs. A job's shards become ready once its dependencies have succeeded."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from threading import Thread
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hpcwdl import log
from hpcwdl.errors import ErrorType, HpcwdlError, ShardError
from hpcwdl.json_values import leaves_of
from hpcwdl.model import FETCH_CALL, CustomError, Failure, Json, Request, Shard, Source
from hpcwdl.site.settings import Site
from hpcwdl.store.folder import RunFolder, shard_name
from hpcwdl.store.seen import NotFetched, SeenFiles
from hpcwdl.store.values import digest, load_value, store_if_large
from hpcwdl.tes.plan import image_choices
from hpcwdl.tes.task import JobLog, TesInput, TesTask
from hpcwdl.tes.url_inputs import fetched_url, is_fetched, sources_of
from hpcwdl.tibanna.job import WorkflowInstance, group_folder, read_jobs
from hpcwdl.tibanna.sizing import disks_for_inputs
from hpcwdl.tibanna.targets import WorkflowOutput, named_outputs
from hpcwdl.transfer.fetch import copy_of
from hpcwdl.transfer.urls import Outage, TransferError, is_url
from hpcwdl.units import GIB

if TYPE_CHECKING:
    from hpcwdl.wdl.plan import WorkflowPlan

STAGE = "stage-inputs"  # no WDL call has a hyphen in its name
DELIVER = "deliver-outputs"
_TRANSFER_REQUEST = Request(cpu=1, memory=GIB)
_LOGGED_CALLS = 200
_MOST_LOGS_AT_END = 1000  # the run's end waits for these; jobs that ran come first
_LOG_UPLOAD_SECONDS = 60


class _SavedJobsPlan(Struct):
    """What a `JobsPlan` saves, to go on from later."""

    started: set[int] = set()
    ready: list[Shard] = []
    workflows: dict[int, bytes | None] = {}  # the saved plans of the groups under way
    calls: dict[int, dict[str, str]] = {}  # for a WDL job's log: its shards' keys and folders
    results: dict[int, dict[str, Json]] = {}  # the outputs of WDL jobs' workflows
    delivered: dict[int, list[str]] = {}  # by the jobs that have succeeded


class JobsPlan:
    """A `Plan` for the Tibanna jobs of one run."""

    def __init__(self, run: RunFolder, site: Site, saved: bytes | None, seen: SeenFiles | None) -> None:
        self._site = site
        self._seen = seen or SeenFiles(run)
        self._waiting_for_size: dict[Source, list[int]] = defaultdict(
            list
        )  # jobs, by an input that is being fetched
        self._run = run
        self._stored = read_jobs(run)
        self._jobs = self._stored.jobs
        self._state = msgspec.msgpack.decode(saved, type=_SavedJobsPlan) if saved else _SavedJobsPlan()
        self._ready = deque(self._state.ready)
        self._workflows: dict[int, WorkflowPlan] = {}
        self._active_groups = dict.fromkeys(self._state.workflows)  # groups that may have shards to give
        self._startable: deque[int] = deque()  # jobs that wait for no other job of this run
        self._followers: dict[int, list[int]] = defaultdict(list)
        self._waiting_for_run: dict[str, list[int]] = defaultdict(
            list
        )  # by the folder of the run that they wait for
        self._succeeded_runs: set[str] = set()
        for number, job in enumerate(self._jobs):
            if number not in self._state.started:
                for other in job.after_jobs:
                    self._followers[other].append(number)
                self._mark_if_startable(number)

    def take(self, limit: int) -> list[Shard]:
        for folder in [folder for folder in self._waiting_for_run if self._has_succeeded(folder)]:
            self._startable += self._waiting_for_run.pop(folder)
        for source in self._waiting_for_size.keys() - self._seen.awaited:
            self._startable += self._waiting_for_size.pop(source)
        self._active_groups |= {group: None for group, plan in self._workflows.items() if plan.awaits_files}
        shards: list[Shard] = []
        while len(shards) < limit:
            if self._ready:
                shards.append(self._ready.popleft())
            elif self._startable:
                self._start(self._startable.popleft())
            elif self._active_groups:
                shards += self._take_calls(next(iter(self._active_groups)), limit - len(shards))
            else:
                break
        return shards

    def succeeded(self, key: str, outputs: dict[str, Json], execution: str = "") -> None:
        number = self._number(key)
        step = key.removeprefix(self._stored.key(number))[1:]
        instance = self._jobs[number].instance
        if instance is None or step == DELIVER:
            self._state.delivered[number] = outputs.get("outputs", [])
            self._state.calls.pop(number, None)
            for follower in self._followers.pop(number, ()):
                self._mark_if_startable(follower)
        elif step == STAGE:
            self._start_group(instance.group)
        else:
            self._workflow(instance.group).succeeded(key, outputs, execution)
            self._active_groups[instance.group] = None

    def faults(self) -> list[str]:
        faults = [fault for group in self._state.workflows for fault in self._workflow(group).faults()]
        for folder, numbers in self._waiting_for_run.items():
            if why := _why_never_succeeds(RunFolder(folder)):
                faults.append(f"{self._stored.key(numbers[0])} depends on the run {folder}, which {why}")
        return faults

    def blocked(self) -> str | None:
        awaited = [folder for folder in self._waiting_for_run if not _why_never_succeeds(RunFolder(folder))]
        return f"waiting for the run {awaited[0]}" if awaited else None

    def outputs(self) -> dict[str, Json] | None:
        return self.partial_outputs() if len(self._state.delivered) == len(self._jobs) else None

    def finished_outputs(self) -> Iterator[tuple[str, str, Json]]:
        if self._state.delivered or self._state.results:
            yield from (("", name, value) for name, value in self.partial_outputs().items())

    def labels(self) -> dict[str, bool]:
        return {}

    def newly_finished(self) -> list[tuple[str, tuple[int, ...], dict[str, Json]]]:
        return []

    def partial_outputs(self) -> dict[str, Json]:
        state, numbers = self._state, range(len(self._jobs))
        columns: dict[str, list[Json]] = {
            "jobid": [job.jobid for job in self._jobs],
            "outputs": [state.delivered.get(number) for number in numbers],
        }
        if state.results:
            columns["results"] = [state.results.get(number) for number in numbers]
        return {
            f"{self._stored.name}.{name}": values if len(numbers) > 1 else values[0]
            for name, values in columns.items()
        }

    def output_paths(self) -> Iterable[str]:
        for number, results in self._state.results.items():
            instance = self._jobs[number].instance
            assert instance
            files = _paths([results[f"{instance.workflow}.{name}"] for name in instance.file_outputs])
            yield from (path for path in files if path.startswith(f"{self._run.calls}/"))
        yield from _paths(list(self._state.delivered.values()))

    def custom_errors(self, shard: Shard) -> Iterable[CustomError]:
        return () if shard.call == FETCH_CALL else self._jobs[self._number(shard.key)].custom_errors

    def stopped(self, read_error: Callable[[], Json]) -> None:
        """Send the logs of the jobs that did not succeed, unless their runner has sent them."""
        error = read_error()
        failures: dict[int, dict[str, Json]] = defaultdict(dict)
        for key, entry in error["tasks"].items():
            if entry["name"] != FETCH_CALL:
                failures[self._number(key)][key] = entry
        unlogged = [
            number
            for number, job in enumerate(self._jobs)
            if number not in self._state.delivered
            and (
                job.instance
                or [one["errorType"] for one in failures[number].values()] != [ErrorType.COMMAND_FAILED]
            )
        ]
        unlogged.sort(key=lambda number: not any(one["duration"] >= 0 for one in failures[number].values()))
        is_reachable = True
        for number in unlogged[:_MOST_LOGS_AT_END]:
            send = partial(self._send_log, number, failures[number], error["reason"])
            if not is_url(self._jobs[number].job_log.stem):
                with log.tolerating("write a job's log", HpcwdlError, OSError):
                    send()
            elif is_reachable and not (is_reachable := _send_with_timeout(send)):
                log.note("the bucket for logs does not answer, so the other jobs' logs are not sent")

    def _send_log(self, number: int, failures: dict[str, Json], run_reason: str) -> None:
        from hpcwdl.tes.job_log import record_end

        job_log = replace(self._jobs[number].job_log, calls=self._state.calls.get(number, {}))
        shown = list(failures.items())[:_LOGGED_CALLS]
        reasons = [f"{key}: {entry['errorType']}: {entry['reason']}" for key, entry in shown]
        others = [entry for key, entry in shown if key not in job_log.calls]
        logs = [entry.get(name) or "" for entry in others for name in ("stdoutFile", "stderrFile")]
        record_end(job_log, logs, {}, "\n".join(reasons) or run_reason)

    def save(self) -> bytes:
        self._state.ready = list(self._ready)
        self._state.workflows |= {group: plan.save() for group, plan in self._workflows.items()}
        return msgspec.msgpack.encode(self._state)

    def _number(self, key: str) -> int:
        return int(key[len(self._stored.name) + 1 :].partition("]")[0]) if len(self._jobs) > 1 else 0

    def _mark_if_startable(self, number: int) -> None:
        if all(other in self._state.delivered for other in self._jobs[number].after_jobs):
            self._startable.append(number)

    def _has_succeeded(self, folder: str) -> bool:
        if folder not in self._succeeded_runs and os.path.exists(RunFolder(folder).outputs):
            self._succeeded_runs.add(folder)
        return folder in self._succeeded_runs

    def _start(self, number: int) -> None:
        """Start a job, unless it must wait for another run or for inputs that decide its disk."""
        job = self._jobs[number]
        if awaited := next((folder for folder in job.after_runs if not self._has_succeeded(folder)), None):
            self._waiting_for_run[awaited].append(number)
            return
        try:
            with suppress(TransferError):
                self._copies_to_measure(number)
        except NotFetched as missing:
            self._waiting_for_size[missing.source].append(number)
            return
        except ShardError:
            pass  # its first shard needs the same files, and fails for it
        self._state.started.add(number)
        if job.instance and job.task:
            self._ready.append(self._shard(number, STAGE, job.task, replace(job.job_log, closes=False)))
        elif job.instance:
            self._start_group(job.instance.group)
        elif job.task:
            shard = self._shard(number, "", job.task, job.job_log)
            shard.request = self._request(number, shard)
            self._ready.append(shard)

    def _request(self, number: int, shard: Shard) -> Request:
        """The job's request, with the disk that its inputs need. If that fails, so does the shard."""
        job = self._jobs[number]
        if rule := job.disk_rule:
            try:
                disks = disks_for_inputs(rule.factor, rule.as_is, self._copies_to_measure(number))
                job.request, job.disk_rule = replace(job.request, disks=disks), None
            except (TransferError, ShardError) as error:
                shard.problem = shard.problem or Failure(ErrorType.INPUT, str(error))
        return job.request

    def _copies_to_measure(self, number: int) -> list[TesInput]:
        """The inputs that decide a job's disk, as local copies so that no server is asked.

        Raises as `SeenFiles.require` does.
        """
        inputs = rule.inputs if (rule := self._jobs[number].disk_rule) else []
        copies = {(url, by): copy_of(url, self._run.downloads, by) for url, by in sources_of(inputs)}
        self._seen.require(copies)
        return [
            TesInput(entry.path, copies[fetched_url(entry), entry.profile]) if is_fetched(entry) else entry
            for entry in inputs
        ]

    def _shard(self, number: int, step: str, task: TesTask, job_log: JobLog) -> Shard:
        suffix = f".{step}" if step else ""
        return Shard(
            key=self._stored.key(number) + suffix,
            call=self._stored.name + suffix,
            name=step or self._stored.name,
            kind="tes",
            task="job",
            index=(number,) if len(self._jobs) > 1 else (),
            inputs={"jobid": self._jobs[number].jobid},
            request=_TRANSFER_REQUEST,
            downloads=(store_if_large(self._run, urls),) if (urls := sources_of(task.inputs)) else (),
            images=image_choices(task.images(), self._stored.folder),
            details={"task": store_if_large(self._run, msgspec.to_builtins(replace(task, job_log=job_log)))}
            | self._dependency_details(number),
        )

    def _dependency_details(self, number: int) -> dict[str, str]:
        """What a job waits for, as a detail of its shards.

        Jobs that wait for different ones may find different files in the same folder.
        """
        job = self._jobs[number]
        awaited = [*job.after_jobs, *job.after_runs]
        return {"awaited": digest(msgspec.json.encode(awaited))} if awaited else {}

    def _start_group(self, group: int) -> None:
        if group not in self._state.workflows and self._stored.groups[group][0] not in self._state.results:
            self._state.workflows[group] = None
            self._active_groups[group] = None

    def _workflow(self, group: int) -> "WorkflowPlan":
        from hpcwdl.wdl.frontend import open_instances

        if group not in self._workflows:
            self._workflows[group] = open_instances(
                self._run, group_folder(group), self._site, self._state.workflows[group], self._seen
            )
        return self._workflows[group]

    def _take_calls(self, group: int, limit: int) -> list[Shard]:
        workflow, numbers = self._workflow(group), self._stored.groups[group]
        shards = workflow.take(limit)
        if len(shards) < limit:
            del self._active_groups[group]
        for shard in shards:
            self._apply_job_settings(shard, numbers[shard.index[0]])
        for position, values in workflow.finished():
            self._ready.append(self._delivery_shard(numbers[position], values))
        if len(shards) < limit and all(number in self._state.results for number in reversed(numbers)):
            del self._workflows[group], self._state.workflows[group]
        return shards

    def _apply_job_settings(self, shard: Shard, number: int) -> None:
        """Give a WDL call's shard its job's index and environment, and the resources that it omits."""
        job, asked, whole = self._jobs[number], shard.request, self._request(number, shard)
        assert job.instance
        shard.index = (number, *shard.index[1:]) if len(self._jobs) > 1 else shard.index[1:]
        shard.request = replace(
            asked,
            cpu=asked.cpu or whole.cpu,
            memory=asked.memory or whole.memory,
            disks=asked.disks or whole.disks,
            preemptible=asked.preemptible or whole.preemptible,
        )
        shard.details = shard.details | self._dependency_details(number)
        if job.instance.env:
            shard.details = shard.details | {"env": job.instance.env}
        calls = self._state.calls.setdefault(number, {})
        if len(calls) < _LOGGED_CALLS:
            calls[shard.key] = self._run.shard(shard_name(shard.call, shard.index, 0)).path

    def _delivery_shard(self, number: int, values: dict[str, Json]) -> Shard:
        """Record the outputs of a WDL job's workflow, and make the shard that delivers them."""
        job = self._jobs[number]
        assert job.instance
        values = {name: load_value(self._run, value) for name, value in values.items()}
        self._state.results[number] = {
            f"{job.instance.workflow}.{name}": value for name, value in values.items()
        }
        task, problem = TesTask(shared_destinations=len(self._jobs) > 1), None
        try:
            task.outputs = named_outputs(job.instance.targets, _results(job.instance, values))
        except ValueError as error:
            problem = Failure(ErrorType.OUTPUT, str(error))
        job_log = replace(job.job_log, opens=job.task is None, calls=self._state.calls.get(number, {}))
        shard = replace(self._shard(number, DELIVER, task, job_log), problem=problem)
        shard.details["after"] = digest(msgspec.json.encode([output.source for output in task.outputs]))
        return shard


def _send_with_timeout(send: Callable[[], None]) -> bool:
    """Send a log, and return whether the server answered in time.

    An upload has no time limit of its own, so it runs in a thread that is abandoned if it is slow.
    """
    answers = []

    def try_to_send() -> None:
        try:
            send()
            answers.append(True)
        except (HpcwdlError, OSError) as error:
            log.note(f"could not send a job's log: {error}")
            answers.append(not isinstance(error, Outage))

    (sender := Thread(target=copy_context().run, args=(try_to_send,), daemon=True)).start()
    sender.join(_LOG_UPLOAD_SECONDS)
    return any(answers)


def _why_never_succeeds(run: RunFolder) -> str | None:
    if os.path.exists(run.error):
        return "failed or was cancelled; resubmit that run, then this one"
    return None if os.path.exists(run.info) else "is gone"


def _paths(value: Json) -> Iterator[str]:
    return (leaf for leaf in leaves_of(value) if isinstance(leaf, str) and leaf.startswith("/"))


def _results(instance: WorkflowInstance, values: dict[str, Json]) -> dict[str, WorkflowOutput]:
    """A workflow's outputs by qualified name, and also by plain name where a target uses that."""
    targets = instance.targets
    mentioned = {*targets.primary, *(name for names in targets.alternatives.values() for name in names)}
    results = {}
    for name, value in values.items():
        if value is not None:
            result = WorkflowOutput(
                list(_paths(value)) if name in instance.file_outputs else [], not isinstance(value, str)
            )
            results[f"{instance.workflow}.{name}"] = result
            if name in mentioned:
                results[name] = result
    return results
