"""`hpcwdl site check --probe`: a tiny job on each partition tries what a run needs of a node."""

import glob
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from hpcwdl import boot
from hpcwdl.containers.images import ImageStore
from hpcwdl.errors import BadInput, HpcwdlError, Problems, ShardError
from hpcwdl.model import Image, Request
from hpcwdl.scheduler.protocol import Full, Job, JobRef, Placement, Refused, Scheduler, Unreachable
from hpcwdl.scheduler.sbatch import classify
from hpcwdl.site import templates
from hpcwdl.site.admission import add_slurm_answers, open_cluster, uses_slurm
from hpcwdl.site.loading import load_site
from hpcwdl.site.lookup import node_settings
from hpcwdl.site.sbatch_check import SbatchCheck
from hpcwdl.site.settings import Site
from hpcwdl.site_commands.check import placements_to_test
from hpcwdl.site_commands.probe_node import NOT_TRIED, ProbeSpec
from hpcwdl.store.files import read_tail, unique_name
from hpcwdl.units import show_duration

_MARK = "hpcwdl-probe"
_LOG_BYTES = 65536
_REQUEST = Request(cpu=1, time=300)
# For each check: what passing means, and what to do if it fails.
_CHECKS = {
    "folder": ("the run folder is shared", "keep runs on a filesystem that the nodes can write"),
    "python": (
        f"{sys.executable} runs hpcwdl",
        "install hpcwdl and its Python where the nodes can read them",
    ),
    "scontrol": ("scontrol answers", "tasks will learn their allocation from Slurm's variables instead"),
    "sbatch": (
        "sbatch works from the node",
        "set enabled = false under [helper], and let cron continue runs",
    ),
    "task": (
        "a task starts, with its scratch folder, set-up and modules",
        "see scratch, setup and modules in the site file",
    ),
    "container": ("a container starts", "see runtime and options under [containers]"),
}


@dataclass
class _Probe:
    """The test job for one partition, and what it has reported so far."""

    job: Job
    ref: JobRef | None = None
    waiting_for: str = "room in your quota"
    ended_at: float | None = None
    fault: str = ""  # why it gave no answers
    answers: dict[str, tuple[int, str]] = field(default_factory=dict)  # exit status and end of output

    @property
    def is_done(self) -> bool:
        return "end" in self.answers or bool(self.fault)

    @property
    def log(self) -> str:
        return read_tail(f"{self.job.log_folder}/0.log", _LOG_BYTES)


def probe_site(
    file: Path | None,
    folder: Path,
    image: str | None,
    timeout: float,
    notify: Callable[[str], None],
    report: Callable[[str], None],
) -> None:
    """Reports a line for each check. Raises BadInput if one failed that runs depend on."""
    site = load_site(file)
    if not uses_slurm(site):
        raise BadInput('--probe needs Slurm: put sbatch on PATH, and leave executor unset or "slurm"')
    if not os.access(folder, os.W_OK) or not folder.is_dir():
        raise BadInput(f"{folder.absolute()} is not a folder that you can write; name one with --dir")
    site, cluster, scheduler = open_cluster(site)
    site, _ = add_slurm_answers(site, cluster, sbatch := SbatchCheck(site, scheduler), ())
    placements = placements_to_test(site, cluster, sbatch, _REQUEST)
    chosen = _image(site, image, notify)
    with tempfile.TemporaryDirectory(
        prefix="hpcwdl-probe-", dir=folder.resolve(), ignore_cleanup_errors=True
    ) as top:
        probes = [_prepare(site, scheduler, each, chosen, top) for each in placements.values()]
        notify(f"Probing {', '.join(placements)} for up to {show_duration(timeout)}")
        try:
            _submit_and_wait(probes, scheduler, site, time.monotonic() + timeout)
        finally:
            for probe in probes:
                if probe.ref and probe.ended_at is None:
                    with suppress(Unreachable):
                        scheduler.cancel(probe.ref)
    _report_results(probes, site, report)


def _image(site: Site, name: str | None, notify: Callable[[str], None]) -> Image | None:
    """The one named, else any that the site keeps."""
    caches = filter(None, (*site.containers.read_only_caches, site.containers.cache))
    local_images = [path for path in site.containers.images.values() if os.path.exists(path)]
    local_images += [path for cache in caches for path in sorted(glob.glob(f"{glob.escape(cache)}/*.sif"))]
    names = (name,) if name else tuple(local_images)
    try:
        return ImageStore(site.containers, os.environ, notify).obtain(names) if names else None
    except ShardError as error:
        raise BadInput(str(error)) from error


def _prepare(site: Site, scheduler: Scheduler, placement: Placement, image: Image | None, top: str) -> _Probe:
    name = f"{_MARK}-{unique_name()}"
    folder = Path(top, name)
    folder.mkdir()
    spec = folder / "spec.json"
    spec.write_bytes(msgspec.json.encode(ProbeSpec(node_settings(site, placement.partition), image)))
    job = Job(name, str(folder / "probe.sbatch"), str(folder), placement)
    sbatch, *arguments = scheduler.command(job)
    script = templates.render(
        "probe.sbatch.j2",
        site.templates,
        directives=scheduler.directives(job),
        mark=_MARK,
        marker=str(spec),
        sbatch=[sbatch, "--test-only", *scheduler.directives(job), *arguments],
        node_check=boot.command(ProbeSpec.__module__, str(spec)),
    )
    Path(job.script).write_bytes(os.fsencode(script))
    return _Probe(job)


def _submit_and_wait(probes: list[_Probe], scheduler: Scheduler, site: Site, deadline: float) -> None:
    pause = 0.5
    while unfinished := [probe for probe in probes if not probe.is_done]:
        with suppress(Full):  # the rest go as the first ones end
            for probe in unfinished:
                if probe.ref is None:
                    _submit(probe, scheduler)
                    time.sleep(site.limits.submit_interval)
        time.sleep(max(0, min(max(pause, site.limits.poll_interval), deadline - time.monotonic())))
        pause = min(pause * 1.5, 15)
        states = {state.job: state for state in scheduler.poll()}
        for probe in unfinished:
            if probe.ref:
                state = states.get(probe.ref)
                probe.waiting_for = state.waiting_for if state else ""
                if probe.ended_at is None and (state is None or state.phase == "ended"):
                    probe.ended_at = time.monotonic()
                _read_answers(probe, site, deadline)
        if time.monotonic() >= deadline:
            return


def _submit(probe: _Probe, scheduler: Scheduler) -> None:
    try:
        probe.ref = JobRef(scheduler.submit(probe.job), probe.job.name)
    except Refused as error:
        probe.fault = f"Slurm refused the job: {error}"


def _read_answers(probe: _Probe, site: Site, deadline: float) -> None:
    log = probe.log
    for line in log.split("\n"):
        fields = line.split("\t", 3)
        if len(fields) == 4 and fields[0] == _MARK and fields[2].isdigit():
            _, check, status, output = fields
            # The probe itself may fill the quota. That answer still shows that sbatch reached Slurm.
            quota_is_full = check == "sbatch" and isinstance(classify(output), Full)
            probe.answers[check] = 0 if quota_is_full else int(status), output.strip()
    if probe.is_done or probe.ended_at is None:
        return
    if time.monotonic() >= min(deadline, probe.ended_at + site.limits.filesystem_delay):
        unshared = f"it left no log, so the run folder is not shared; {_CHECKS['folder'][1]}"
        probe.fault = f"the job ended early: {log.strip().splitlines()[-1] if log.strip() else unshared}"


def _report_results(probes: list[_Probe], site: Site, report: Callable[[str], None]) -> None:
    problems = Problems()
    harmless = {"scontrol"} if site.helper.enabled else {"scontrol", "sbatch"}
    for probe in probes:
        partition = probe.job.placement.partition
        report(f"{partition}:")
        for check, (meaning, advice) in _CHECKS.items():
            if check in probe.answers:
                status, output = probe.answers[check]
                verdict = "ok" if status == 0 else "not tried" if status == NOT_TRIED else "FAILED"
                report(f"  {verdict:9}  {meaning}" + f" ({output})" * bool(status and output))
                if verdict == "FAILED" and check not in harmless:
                    problems.add(f"partition {partition}: the {check} check failed; {advice}")
        if probe.fault:
            report(f"  {'FAILED':9}  {probe.fault}")
            problems.add(f"partition {partition}: {probe.fault}")
        elif not probe.is_done:
            report(f"  {'not tried':9}  out of time: {probe.waiting_for or 'the job was still running'}")
    problems.raise_any()
    if late := [probe.job.placement.partition for probe in probes if not probe.is_done]:
        raise HpcwdlError(f"no answer from {', '.join(late)} in time; try again with a longer --timeout")
