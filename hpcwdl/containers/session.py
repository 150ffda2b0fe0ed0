"""A running container that takes one command after another."""

import os
import re
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from shlex import join, quote
from typing import TYPE_CHECKING

from hpcwdl.containers.layout import CONTROL, Layout
from hpcwdl.containers.loan import Loan
from hpcwdl.containers.processes import Finished, Supervisor, family, is_readable
from hpcwdl.store.files import read_tail

if TYPE_CHECKING:
    from psutil import Process

# For each line on its input, runs the script that waits in the control folder, and answers with a report.
# `kill -1` means every process in sight, so it is used only by the first process of the container's own
# process table. That succeeds until the last zombie is gone; waiting for a subshell collects them.
_LOOP = f"""trap : TERM INT HUP
hpcwdl_shm=$(echo /dev/shm/* /dev/shm/.*)
echo "first=$$"; echo over
while read -r hpcwdl_line; do
    (. {CONTROL}/next)
    echo "code=$?"
    hpcwdl_tries=0
    while [ $$ = 1 ] && [ $((hpcwdl_tries += 1)) -lt 5000 ] && kill -9 -1 2>/dev/null; do (:); done
    set -- /dev/shm/* /dev/shm/.*
    [ "$*" = "$hpcwdl_shm" ] || echo litter
    times; echo over
done"""
SHELL = ["/bin/sh", "-c", _LOOP]
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SHELL_OWNED = (
    "UID",
    "EUID",
    "PPID",
    "SHELLOPTS",
    "BASHOPTS",
    "BASH_VERSINFO",
    "OPTIND",
    "RANDOM",
    "SECONDS",
)
_TIME = re.compile(rb"(\d+)m *(\d+)[.,](\d+)s")


class NoWorkdir(Exception):
    """The command's working folder is not in the container."""


class Gone(Exception):
    """The container ended before it took the command."""


class Session:
    def __init__(
        self, supervisor: Supervisor, argv: Sequence[str], env: Mapping[str, str], layout: Layout
    ) -> None:
        """Start `argv`, which ends in SHELL. If that fails, `started` is false and `words` says why."""
        self.layout = layout
        self.loan: Loan | None = None  # where its first command's mounts can serve later ones
        self._supervisor = supervisor
        self._log = f"{layout.folder}/log"
        self._report = b""
        self.ended = False
        self._cpu_seconds = 0.0
        self._shell: int | None = None
        self._unread_orders, self._orders = os.pipe()
        self._reports, reports = os.pipe()
        try:
            with open(self._log, "wb") as log:
                self._child = supervisor.start(
                    argv, env=env, cwd="/", stdin=self._unread_orders, stdout=reports, stderr=log
                )
        finally:
            os.close(reports)
        self._script = os.open(f"{layout.control}/next", os.O_WRONLY | os.O_CREAT, 0o600)
        self.started = False
        supervisor.watch(self, measure=False)
        supervisor.include_helpers(self._child)
        self.started = not self.ended
        # Without a process table of its own, only ending the container ends what a command left running.
        self.is_clean = b"first=1\n" in self._report

    def words(self) -> str:
        return read_tail(self._log, 8192)

    def execute(
        self,
        argv: Sequence[str],
        workdir: str,
        env: Mapping[str, str],
        streams: Sequence[str],
        any_shell: bool,
    ) -> Finished:
        """All paths are the container's. With `any_shell`, sh stands in for a missing bash."""
        script = os.fsencode(_script(argv, workdir, env, streams, any_shell))
        os.pwrite(self._script, script, 0)
        os.ftruncate(self._script, len(script))
        self._report = b""
        os.write(self._orders, b"\n")
        peak_memory = self._supervisor.watch(self)
        if self.ended:
            self.is_clean = False
            if is_readable(self._unread_orders, 0) and not self._supervisor.interrupted:
                raise Gone
            return Finished(128 + signal.SIGKILL, peak_memory, 0.0)
        if b"no-workdir" in self._report:
            raise NoWorkdir
        if b"no-streams" in self._report:
            raise OSError(0, self.words().strip().rpartition("\n")[2])
        code = int(self._report.partition(b"code=")[2].split()[0])
        # After a kill, the helper that serves the image's files may be dead too.
        self.is_clean = self.is_clean and code < 126 and b"litter" not in self._report
        return Finished(code, peak_memory, self._new_cpu_seconds())

    def close(self) -> None:
        """End the container. Its layout stays."""
        os.close(self._orders)
        os.close(self._unread_orders)
        os.close(self._script)
        for _ in range(1 if self._supervisor.interrupted else 20):  # the runtime tidies up after itself
            if is_readable(self._reports, 0.25):
                break
        self._supervisor.finish(self._child)
        os.close(self._reports)

    def wait(self, timeout: float) -> bool:
        while is_readable(self._reports, timeout):
            chunk = os.read(self._reports, 65536)
            self._report += chunk
            self.ended = not chunk
            if self.ended or self._report.endswith(b"over\n"):
                return True
        self.ended = self._child.wait(0)
        return self.ended

    def members(self) -> "list[Process]":
        import psutil

        if self._shell is None:
            for process in family(self._child.pid):
                with suppress(psutil.Error):
                    if self._shell is None and process.cmdline()[1:] == SHELL[1:]:
                        self._shell = process.pid
        return family(self._shell)[1:] if self._shell else []

    def terminate(self) -> None:
        import psutil

        if not self.started:
            self._child.terminate()
        for process in self.members():
            with suppress(psutil.Error):
                process.terminate()

    def kill(self) -> None:
        self._child.kill()

    def _new_cpu_seconds(self) -> float:
        """`times` ends with the user and system time of all the shell's children so far."""
        parts = _TIME.findall(self._report)[-2:]
        total = sum(60 * int(minutes) + float(whole + b"." + part) for minutes, whole, part in parts)
        before, self._cpu_seconds = self._cpu_seconds, total
        return max(0.0, total - before)


def _script(
    argv: Sequence[str], workdir: str, env: Mapping[str, str], streams: Sequence[str], any_shell: bool
) -> str:
    plain: list[str] = []
    odd: list[str] = []  # names that only `env` can set
    for name, value in env.items():
        (plain if _NAME.fullmatch(name) and name not in _SHELL_OWNED else odd).append(f"{name}={value}")
    stdin, stdout, stderr = map(quote, streams)
    redirections = "<&4 >&5 2>&6 4<&- 5>&- 6>&-"
    lines = [
        f"cd {quote(workdir)} 2>/dev/null || {{ echo no-workdir; exit; }}",
        f"command exec 4<{stdin} 5>>{stdout} 6>>{stderr} || {{ echo no-streams; exit; }}",
        f"export {join(plain)}",
    ]
    setter = ["/usr/bin/env", *odd] if odd else []
    if any_shell:
        lines.append(
            f"command -v bash >/dev/null || exec {join([*setter, '/bin/sh', *argv[1:]])} {redirections}"
        )
    return "\n".join([*lines, f"exec {join([*setter, *argv])} {redirections}\n"])
