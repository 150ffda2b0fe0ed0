"""A job as sbatch's options, and sbatch's answer as an id or an error."""

import hashlib
import math
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

from hpcwdl import log, timing
from hpcwdl.errors import HpcwdlError
from hpcwdl.scheduler.commands import dependency, own_words
from hpcwdl.scheduler.protocol import Full, Job, Placement, Refused, Unreachable
from hpcwdl.units import MIB

# Releases disagree on quoting in #SBATCH lines, so an option that would need any goes on the command line.
_FITS_DIRECTIVE = re.compile(r"--[\w-]+(=[\w@%+=:,./?&|*\[\]()-]+)?", re.ASCII)
_JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?$", re.MULTILINE)
_WOULD_START = re.compile(r"Job \d+ to start at .*?(?: in partition (\S+))?$", re.MULTILINE)
_FULL = re.compile(
    "(Max|Grp)Submit|MaxJobCount|Resource temporarily unavailable|retrying|I/O error writing script"
    "|partition not available|Required node not available|not (available|usable) now|nodes are busy"
)
_NO_ANSWER = re.compile(
    "Socket timed out|Unable to contact|Zero Bytes|Connection (refused|reset|timed out)|Transport endpoint"
    "|Communication \\w+ failure|authentication error|Munge|standby mode|Unexpected (message|missing)"
    "|Insane message|Message (send|receive) failure|rate limit",
    re.IGNORECASE,
)
_MOST_WORDS = 2000  # characters; a wrapper may begin with a long banner
_FIRST_RETRY = 1.0  # seconds that sbatch sleeps before it tries a full controller again


class NoJobId(Refused):
    """sbatch exited with 0 but printed no id. A site's wrapper may or may not have submitted the job."""


class Submitter:
    """Turns a job into sbatch's options, and runs sbatch."""

    def __init__(self, env: Mapping[str, str], cluster: str | None = None) -> None:
        self._env = env
        self._cluster = [f"--clusters={cluster}"] if cluster else []

    def directives(self, job: Job) -> list[str]:
        return [option for option in self._options(job) if _FITS_DIRECTIVE.fullmatch(option)]

    def command(self, job: Job) -> list[str]:
        options = [option for option in self._options(job) if not _FITS_DIRECTIVE.fullmatch(option)]
        return [
            "sbatch",
            "--parsable",
            *self._cluster,
            *options,
            *_exclusion(job),
            os.path.abspath(job.script),
        ]

    def submit(self, job: Job) -> str:
        with log.command(argv := self.command(job)):
            stdout, stderr, status = self._call(argv, job)
            if job_ids := _JOB_ID.findall(stdout):
                return str(job_ids[-1])
            error = classify("") if status is None else classify(stderr, stdout)
            raise NoJobId(str(error)) if status == 0 and isinstance(error, Refused) else error

    def test(self, job: Job) -> str:
        sbatch, *arguments = self.command(job)
        with log.command(argv := [sbatch, "--test-only", *arguments]):
            stdout, stderr, status = self._call(argv, job)
            if found := _WOULD_START.search(f"{stdout}\n{stderr}"):
                return found[1] or ""
            raise classify(stderr, stdout) if status else Unreachable("sbatch --test-only gave no verdict")

    def _call(self, argv: list[str], job: Job) -> tuple[str, str, int | None]:
        try:
            self._link_log_folder(job)
            return _run(argv, self._env, job.log_folder)
        except OSError as error:
            raise Refused(f"cannot run sbatch: {error}") from error

    def _options(self, job: Job) -> Iterator[str]:
        yield f"--job-name={job.name}"
        if job.elements is not None:
            yield f"--array=0-{job.elements - 1}" + (f"%{job.max_parallel}" if job.max_parallel else "")
        yield from _resources(job.placement)
        yield from _site_options(job.placement)
        if job.start.after_any:
            yield f"--dependency={dependency(job.start)}"
        if job.start.delay:
            yield f"--begin=now+{job.start.delay}"
        yield "--requeue" if job.requeue else "--no-requeue"
        yield "--export=ALL"
        head, tail = _split_at_backslash(job.log_folder)
        folder = self._link_to(head) + tail if head else tail
        yield f"--chdir={folder}"
        yield f"--output={folder.replace('%', '%%')}/{'0' if job.elements is None else '%a'}.log"
        yield "--open-mode=append"

    def _link_to(self, folder: str) -> str:
        """The link that replaces a folder with a backslash, where Slurm would not fill in the index."""
        home = self._env.get("HOME") or os.path.expanduser("~")
        cache = self._env.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
        return os.path.join(cache, "hpcwdl", "links", hashlib.sha256(os.fsencode(folder)).hexdigest()[:32])

    def _link_log_folder(self, job: Job) -> None:
        if head := _split_at_backslash(job.log_folder)[0]:
            link = self._link_to(head)
            if "\\" in link:
                raise Refused(f"Slurm cannot log to {head}: set XDG_CACHE_HOME to a path with no backslash")
            os.makedirs(os.path.dirname(link), exist_ok=True)
            with suppress(FileExistsError):
                os.symlink(head, link)


def classify(stderr: str, stdout: str = "") -> HpcwdlError:
    """The error for an sbatch that printed this and no id. A site's wrapper may explain on `stdout`."""
    telling = own_words(stderr) or own_words(stdout)
    if not telling or _NO_ANSWER.search(telling):
        return Unreachable(f"sbatch failed: {telling or 'it printed no job id'}")
    return (
        Full(telling) if _FULL.search(telling) else Refused(own_words(f"{stdout}\n{stderr}")[-_MOST_WORDS:])
    )


def _resources(placement: Placement) -> Iterator[str]:
    mebibytes = math.ceil(placement.memory / MIB)
    gpus = ":".join(filter(None, [placement.gpu_type, str(placement.gpus)]))
    values = {
        "partition": placement.names_partition and placement.partition,
        "reservation": placement.reservation,
        "account": placement.account,
        "qos": placement.qos,
        "constraint": placement.constraint,
        "nodes": 1,
        "ntasks": 1,
        "cpus-per-task": placement.cpu,
        "mem": placement.memory_option == "mem" and f"{max(1, mebibytes)}M",  # 0 would be the whole node
        "mem-per-cpu": placement.memory_option == "mem-per-cpu"
        and f"{max(1, math.ceil(mebibytes / placement.cpu))}M",
        "time": placement.time is not None and max(1, math.ceil(placement.time / 60)),
        placement.gpu_option: placement.gpus
        and placement.gpu_option != "none"
        and (f"gpu:{gpus}" if placement.gpu_option == "gres" else gpus),
        "tmp": placement.tmp and f"{math.ceil(placement.tmp / MIB)}M",
    }
    return (f"--{name}={value}" for name, value in values.items() if value)


def _site_options(placement: Placement) -> Iterator[str]:
    for option in placement.options:
        yield from [option] if re.match(r"--[\w-]+=", option) else _split(option)


def _split(option: str) -> list[str]:
    """`--mail-type FAIL` or `-C avx2` as arguments, of which a long option's stay together."""
    try:
        name, *values = shlex.split(option)
    except ValueError as error:
        raise Refused(f"the site's sbatch option {option!r} cannot be read: {error}") from error
    return [f"{name}={values[0]}"] if name.startswith("--") and len(values) == 1 else [name, *values]


def _exclusion(job: Job) -> list[str]:
    """The option that excludes nodes. It overrides the site's own --exclude, and so repeats those nodes."""
    site = re.findall(r"(?:^| )(?:--exclude=|-x ?)(\S+)", " ".join(_site_options(job.placement)))
    nodes = [*job.placement.excluded_nodes, *job.avoid_nodes]
    return [f"--exclude={','.join([*site, *nodes])}"] if nodes else []


def _split_at_backslash(folder: str) -> tuple[str, str]:
    """The path up to its last name with a backslash, if any, and the rest."""
    path = os.path.abspath(folder)
    match = re.match(r".*\\[^/]*", path, re.DOTALL)
    return (match[0], path[match.end() :]) if match else ("", path)


def _run(argv: list[str], env: Mapping[str, str], cwd: str) -> tuple[str, str, int | None]:
    """sbatch's output, errors and exit status, which is None if a request may still be on its way.

    It is stopped as soon as it starts on its two minutes of retries.
    """
    pipe = subprocess.PIPE
    with subprocess.Popen(
        argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
    ) as sbatch:
        try:
            in_doubt = _await_answer(sbatch)
        finally:
            sbatch.kill()
        stdout, stderr = (output.decode(errors="replace") for output in sbatch.communicate())
    return stdout, stderr, None if in_doubt else sbatch.returncode


def _await_answer(sbatch: "subprocess.Popen[bytes]") -> bool:
    """Wait until sbatch ends or starts retrying. True if a request may still reach the controller."""
    quiet_at = time.monotonic()
    deadline = quiet_at + timing.COMMAND_TIMEOUT
    while (now := time.monotonic()) < deadline:
        try:
            sbatch.communicate(timeout=0.1)
            return sbatch.returncode < 0
        except subprocess.TimeoutExpired as waiting:
            if b"retrying" in (waiting.stderr or b""):
                return time.monotonic() - quiet_at > 0.9 * _FIRST_RETRY
        quiet_at = now
    return True
