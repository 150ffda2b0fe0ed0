"""A running container, whose shell starts one command after another."""

import os
import re
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from shlex import join, quote
from typing import TYPE_CHECKING

from hpcwdl.attempt import Command
from hpcwdl.containers.layer import WritableLayer
from hpcwdl.containers.leftovers import Leftovers
from hpcwdl.containers.mounts import CONTROL, MountTable
from hpcwdl.containers.pipes import Pipes, named_pipes
from hpcwdl.containers.processes import CommandResult, Supervisor, is_readable, process_tree
from hpcwdl.containers.shared_mounts import ShardMount, SwappedMounts
from hpcwdl.store.files import read_tail

if TYPE_CHECKING:
    from psutil import Process

# Lists what the image has in its home. The arguments are that home and the user, if the image names them.
# A cache, or a folder that cannot be written to, is listed by its entries, so that others can join them.
_LIST_HOME = """hpcwdl_home=$1
if [ -z "$1" ] && [ -n "$2" ]; then
    while IFS=: read -r hpcwdl_name _ hpcwdl_id _ _ hpcwdl_path _; do
        case $2 in "$hpcwdl_name" | "$hpcwdl_id") hpcwdl_home=$hpcwdl_path; break ;; esac
    done </etc/passwd
    [ "$hpcwdl_home" != "$HOME" ] || hpcwdl_home=/home/$2
fi
echo "home=${hpcwdl_home:=/root}"
hpcwdl_list() { for hpcwdl_path; do [ ! -e "$hpcwdl_path" ] || printf 'has=%s\\n' "$hpcwdl_path"; done; }
hpcwdl_list "$hpcwdl_home"/*
for hpcwdl_name in "$hpcwdl_home"/.[!.]*; do
    if [ -d "$hpcwdl_name" ] && { [ ! -w "$hpcwdl_name" ] || [ "${hpcwdl_name##*/}" = .cache ]; }; then
        hpcwdl_list "$hpcwdl_name"/* "$hpcwdl_name"/.[!.]*
    else
        hpcwdl_list "$hpcwdl_name"
    fi
done"""
# The container's main process. Its first two arguments are those of _LIST_HOME.
# A third argument has it list the mounts below /tmp, and a fourth watch a layer in memory for writes.
# For each line on its input, runs the script that waits in the control folder, and answers with a report.
# If that left processes running, it says so and waits for another line before it kills them.
# `kill -1` means every process in sight, so it is used only by the first process of the container's own
# process table. That succeeds until the last zombie is gone; waiting for a subshell collects them.
_LOOP = f"""trap : TERM INT HUP
[ -d {CONTROL} ] || {{ echo 'FATAL: hpcwdl needs "user bind control = yes"' >&2; exit 1; }}
({_LIST_HOME})
while [ -n "$3" ] && read -r hpcwdl_line; do
    case $hpcwdl_line in *" /tmp"* | *" /var/tmp"*) printf 'mount=%s\\n' "$hpcwdl_line" ;; esac
done </proc/self/mountinfo
hpcwdl_free=${{4:+$(stat -f -c '%d %f' /)}}
echo "first=$$"; echo over
while read -r hpcwdl_line; do
    (. {CONTROL}/next)
    echo "code=$?"
    if [ $$ != 1 ] || kill -0 -1 2>/dev/null; then echo left; echo over; read -r hpcwdl_line; fi
    hpcwdl_tries=0
    while [ $$ = 1 ] && [ $((hpcwdl_tries += 1)) -lt 5000 ] && kill -9 -1 2>/dev/null; do (:); done
    [ -z "$4" ] || [ "$(stat -f -c '%d %f' /)" = "${{hpcwdl_free:-unknown}}" ] || echo written
    times; echo over
done"""
SHELL_ARGV = ["/bin/sh", "-c", _LOOP, "sh"]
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


class ContainerGone(Exception):
    """The container ended before it took the command."""


class RunningContainer:
    """One container and the shell in it. It follows the protocol `processes.Running`."""

    def __init__(
        self,
        supervisor: Supervisor,
        argv: Sequence[str],
        env: Mapping[str, str],
        mount_table: MountTable,
        layer: WritableLayer,
    ) -> None:
        """Start `argv`, which runs SHELL_ARGV. If that fails, `started` is false and `read_log` says why."""
        self.mount_table = mount_table
        self.layer = layer
        self.swapped: SwappedMounts | None = None  # set if later commands can reuse the first one's mounts
        self.shard_mount: ShardMount | None = None  # set if other shards of the call can use the container
        self._pipes = Pipes()
        self._supervisor = supervisor
        self._log = f"{mount_table.folder}/log"
        self._report = b""
        self.ended = False
        self._cpu_seconds = 0.0
        self._shell: int | None = None
        self._shell_stdin, self._to_shell = os.pipe()
        self._reports, reports = os.pipe()
        try:
            with open(self._log, "wb") as log:
                self._child = supervisor.start(
                    argv, env=env, cwd="/", stdin=self._shell_stdin, stdout=reports, stderr=log
                )
        finally:
            os.close(reports)
        self._script = os.open(f"{mount_table.control}/next", os.O_WRONLY | os.O_CREAT, 0o600)
        self.started = False
        supervisor.watch(self, measure=False)
        supervisor.include_child_groups(self._child)
        self.started = not self.ended
        # Without a process table of its own, only ending the container ends what a command left running.
        self.is_clean = b"first=1\n" in self._report
        self.home_files = _home_files(os.fsdecode(self._report))
        self.mounts_in_tmp = re.findall(r"(?m)^mount=(.*)", os.fsdecode(self._report))
        layer.note_start()

    def read_log(self) -> str:
        """The end of what the runtime and the shell have written to standard error."""
        return read_tail(self._log, 8192)

    def execute(self, command: Command, env: Mapping[str, str], stdin: str, any_shell: bool) -> CommandResult:
        """`stdin` is the container's path for it. With `any_shell`, sh is used if bash is missing."""
        with named_pipes(self.mount_table.control, command.stdout, command.stderr) as (self._pipes, out, err):
            streams = stdin, f"{CONTROL}/{out}", f"{CONTROL}/{err}"
            script = os.fsencode(_script(command.argv, str(command.workdir), env, streams, any_shell))
            os.pwrite(self._script, script, 0)
            os.ftruncate(self._script, len(script))
            self._report = b""
            peak_memory = self._advance()
            if self._report.endswith(b"left\nover\n") and not self.ended:
                leftovers = Leftovers(self.members, self._pipes, self._child.pid)
                peak_memory = max(peak_memory, self._supervisor.watch(leftovers))
                self._advance()
        if self.ended:
            self.is_clean = False
            if not (self._report or self._supervisor.interrupted) and is_readable(self._shell_stdin, 0):
                raise ContainerGone
            return CommandResult(128 + signal.SIGKILL, peak_memory, 0.0)
        if b"no-workdir" in self._report:
            raise NoWorkdir
        if b"no-streams" in self._report:
            raise OSError(0, self.read_log().strip().rpartition("\n")[2])
        code = int(self._report.partition(b"code=")[2].split()[0])
        # After a kill, the FUSE process that reads the image may be dead too.
        self.is_clean = self.is_clean and code < 126 and b"written" not in self._report
        return CommandResult(code, peak_memory, self._new_cpu_seconds())

    def close(self) -> None:
        """Stop the container. The folders of its mount table are not removed."""
        os.close(self._to_shell)
        os.close(self._shell_stdin)
        os.close(self._script)
        for _ in range(1 if self._supervisor.interrupted else 20):  # give the runtime time to clean up
            if is_readable(self._reports, 0.25):
                break
        self._supervisor.finish(self._child)
        os.close(self._reports)

    def wait(self, timeout: float) -> bool:
        while self._pipes.wait(self._reports, timeout):
            chunk = os.read(self._reports, 65536)
            self._report += chunk
            self.ended = not chunk
            if self.ended or self._report.endswith(b"\nover\n"):
                return True
        self.ended = self._child.wait(0)
        return self.ended

    def members(self) -> "list[Process]":
        return process_tree(shell)[1:] if (shell := self._shell_pid()) else []

    def terminate(self) -> None:
        import psutil

        if not self.started:
            self._child.terminate()
        for process in self.members():
            with suppress(psutil.Error):
                process.terminate()

    def kill(self) -> None:
        self._child.kill()

    def _advance(self) -> int:
        """Let the shell take its next step, and wait for its report. Gives the peak memory meanwhile."""
        os.write(self._to_shell, b"\n")
        return self._supervisor.watch(self)

    def _shell_pid(self) -> int | None:
        import psutil

        if self._shell is None:
            for process in process_tree(self._child.pid):
                with suppress(psutil.Error):
                    if self._shell is None and process.cmdline()[1:3] == SHELL_ARGV[1:3]:
                        self._shell = process.pid
        return self._shell

    def _new_cpu_seconds(self) -> float:
        """The last command's CPU time. The shell's `times` gives the total of all its children so far."""
        parts = _TIME.findall(self._report)[-2:]
        total = sum(60 * int(minutes) + float(whole + b"." + part) for minutes, whole, part in parts)
        before, self._cpu_seconds = self._cpu_seconds, total
        return max(0.0, total - before)


def _home_files(report: str) -> dict[str, str]:
    """What the image has in its home folder: the paths, by their names below that folder."""
    fields = [line.partition("=") for line in report.split("\n")]
    home = next((value for name, _, value in fields if name == "home"), "")
    if home.strip("/") in ("", "tmp"):  # what an image names that has no home
        return {}
    return {path[len(home) + 1 :]: path for name, _, path in fields if name == "has"}


def _script(
    argv: Sequence[str], workdir: str, env: Mapping[str, str], streams: Sequence[str], any_shell: bool
) -> str:
    """The shell text that starts one command in the container."""
    plain: list[str] = []
    by_env: list[str] = []  # names that only `env` can set
    for name, value in env.items():
        (plain if _NAME.fullmatch(name) and name not in _SHELL_OWNED else by_env).append(f"{name}={value}")
    stdin, stdout, stderr = map(quote, streams)
    redirections = "<&4 >&5 2>&6 4<&- 5>&- 6>&-"
    lines = [
        f"cd {quote(workdir)} 2>/dev/null || {{ echo no-workdir; exit; }}",
        f"command exec 4<{stdin} 5>>{stdout} 6>>{stderr} || {{ echo no-streams; exit; }}",
        f"export {join(plain)}",
    ]
    env_prefix = ["/usr/bin/env", *by_env] if by_env else []
    if any_shell:
        lines.append(
            f"command -v bash >/dev/null || exec {join([*env_prefix, '/bin/sh', *argv[1:]])} {redirections}"
        )
    return "\n".join([*lines, f"exec {join([*env_prefix, *argv])} {redirections}\n"])
