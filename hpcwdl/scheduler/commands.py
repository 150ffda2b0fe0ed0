"""Running Slurm's commands, and those few that elements use too."""

import re
import subprocess
from collections.abc import Mapping

from hpcwdl import log, timing
from hpcwdl.scheduler.environment import scrub
from hpcwdl.scheduler.protocol import JobRef, Start, Unreachable

# Times in epoch seconds, and index ranges at full length.
_OUTPUT_FORMAT = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
_JOB_MOVED_ON = re.compile("Invalid job id|no longer pending|already (finished|complet)|is pending|disabled")


def own_words(stderr: str) -> str:
    """Slurm's error message on one line, without the program's name."""
    lines = (re.sub(r"^\w+: (error|fatal): ", "", line).strip() for line in stderr.splitlines())
    return "; ".join(dict.fromkeys(filter(None, lines)))


def dependency(start: Start) -> str:
    timer = ["after:{}+{}".format(*start.or_running_for)] if start.or_running_for else []
    return "?".join([*(f"afterany:{job_id}" for job_id in start.after_any), *timer])


class Commands:
    """Runs Slurm's commands, and cancels, reschedules and requeues jobs with them."""

    def __init__(self, env: Mapping[str, str], cluster: str | None = None) -> None:
        self._env = scrub(env) | _OUTPUT_FORMAT | ({"SLURM_CLUSTERS": cluster} if cluster else {})

    def ask(self, *argv: str, timeout: float = timing.COMMAND_TIMEOUT) -> str:
        """A command's output. Any failure is Unreachable, so it is never taken for an empty answer."""
        with log.command(argv):
            return self._run(argv, timeout)

    def _run(self, argv: tuple[str, ...], timeout: float) -> str:
        try:
            done = subprocess.run(
                argv,
                env=self._env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{argv[0]} gave no answer in {timeout:g} s") from None
        except OSError as error:
            raise Unreachable(f"cannot run {argv[0]}: {error.strerror}") from error
        if done.returncode:
            words = own_words(done.stderr or done.stdout) or f"exit status {done.returncode}"
            raise Unreachable(f"{argv[0]} failed: {words}")
        return done.stdout

    def cancel(self, job: JobRef, *, pending_only: bool = False) -> None:
        filters = [f"--name={job.name}"] * bool(job.name) + ["--state=PENDING"] * pending_only
        self._ask_about_job("scancel", *filters, job.id)

    def reschedule(self, job: JobRef, start: Start) -> bool:
        changes = (f"Dependency={dependency(start)}", f"StartTime=now+{start.delay}")
        return self._change(job, "PENDING", "update", f"JobId={job.id}", *changes)

    def requeue(self, job: JobRef) -> bool:
        return self._change(job, "RUNNING", "requeue", job.id)

    def has_any(self, job: JobRef, states: str = "PENDING,CONFIGURING,RUNNING,SUSPENDED") -> bool:
        """Whether some element of the job is in one of these states."""
        filters = (f"--jobs={job.id}", f"--name={job.name}", f"--states={states}")
        listed = self._ask_about_job("squeue", "--noheader", "--format=%i", *filters)
        return re.search(r"^\d", listed or "", re.MULTILINE) is not None  # a cluster's name may come first

    def _change(self, job: JobRef, state: str, *arguments: str) -> bool:
        # scontrol goes by id alone, which may by now be another job's.
        return (not job.name or self.has_any(job, state)) and self._ask_about_job(
            "scontrol", *arguments
        ) is not None

    def _ask_about_job(self, *argv: str) -> str | None:
        """None where the job has left the state that the command needs."""
        try:
            return self.ask(*argv)
        except Unreachable as error:
            if _JOB_MOVED_ON.search(str(error)):
                return None
            raise
