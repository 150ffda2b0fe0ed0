"""Commands that run without a container."""

import errno
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile

from hpcwdl.attempt import Command
from hpcwdl.containers.processes import CommandResult, Supervisor
from hpcwdl.containers.runtime import FIND_MODULE, is_program
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.store import outages
from hpcwdl.store.files import read_bytes

_STOPPED = (128 + signal.SIGKILL, 128 + signal.SIGTERM)
# Arguments: a log file, the set-up script, the number of modules, their names, then the command.
# The log's first line is the error to give if this step fails. It is emptied once all steps have passed.
_PREPARE = (
    FIND_MODULE
    + r"""
hpcwdl_log=$1 hpcwdl_setup=$2 hpcwdl_folder=$PWD
hpcwdl_modules=("${@:4:$3}") hpcwdl_argv=("${@:4+$3}")
set --
{
    echo "the site's set-up script failed"
    hpcwdl_find_module
    eval "$hpcwdl_setup" || exit
    for hpcwdl_module in ${hpcwdl_modules[@]+"${hpcwdl_modules[@]}"}; do
        echo "cannot load the module $hpcwdl_module" >|"$hpcwdl_log"
        module load "$hpcwdl_module" || exit
    done
    cd "$hpcwdl_folder" || exit
} </dev/null >>"$hpcwdl_log" 2>&1
: >|"$hpcwdl_log"
exec -- "${hpcwdl_argv[@]}"
"""
)


class Host:
    """Runs commands on the node itself, after the site's set-up script and modules."""

    def __init__(self, supervisor: Supervisor, setup: str, modules: Sequence[str]) -> None:
        self._supervisor = supervisor
        self._setup = setup
        self._modules = modules
        self._environment = dict(os.environb)  # as bytes, which Popen need not encode for each command
        self._environment.pop(b"PWD", None)
        self._programs: dict[str, str] = {}

    def execute(
        self, command: Command, workdir: str, env: dict[str, str], scratch: str, interactive: bool
    ) -> CommandResult:
        modules = [*self._modules, *command.modules]
        if not _needs_no_pwd(command, workdir):
            env = {"PWD": workdir, **env}
        if not (modules or self._setup.strip()):
            return self._run(command.argv, command, workdir, env, interactive)
        log = f"{scratch}/setup.log"
        with suppress(FileNotFoundError):
            os.unlink(log)
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "bash"  # the command's PATH may be its own
        prepare = [shell, "-c", _PREPARE, "hpcwdl", log, self._setup, str(len(modules)), *modules]
        finished = self._run([*prepare, *command.argv], command, workdir, env, interactive)
        if finished.exit_code not in _STOPPED and os.path.exists(log) and (log_text := read_bytes(log)):
            step, _, said = log_text.decode(errors="replace").partition("\n")
            raise ShardError(
                ErrorType.COMMAND_FAILED, f"{step}: {' '.join(said.split())[-1500:] or 'it printed nothing'}"
            )
        return finished

    def _find(self, name: str) -> str:
        """Search PATH once an element, since its folders may be on a shared filesystem."""
        if name not in self._programs:
            folders = takewhile(os.path.isabs, os.get_exec_path(self._environment))  # type: ignore[arg-type]
            self._programs[name] = next(filter(is_program, (f"{folder}/{name}" for folder in folders)), name)
        return self._programs[name]

    def _run(
        self, argv: Sequence[str], command: Command, workdir: str, env: dict[str, str], interactive: bool
    ) -> CommandResult:
        program = argv[0] if "/" in argv[0] or "PATH" in command.env else self._find(argv[0])
        whole = self._environment | {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
        try:
            streams = None if interactive else command
            return self._supervisor.run(argv, streams, executable=program, cwd=workdir, env=whole)
        except OSError as error:
            if error.filename != program or error.errno == errno.E2BIG or outages.is_outage(error):
                raise
            # As a shell reports it, here and in a container.
            with open(os.dup(2) if interactive else command.stderr, "ab") as log:
                log.write(os.fsencode(f"{argv[0]}: {error.strerror}\n"))
            return CommandResult(127 if error.errno == errno.ENOENT else 126, 0, 0.0)


def _needs_no_pwd(command: Command, workdir: str) -> bool:
    """Whether the command is a WDL script in its work folder, where bash finds the right PWD by itself.

    Given PWD, bash checks each folder in it, which asks the file server. Without, it asks only the kernel.
    """
    shard, _, name = workdir.rpartition("/")
    is_script = name == "work" and list(command.argv) == ["bash", f"{shard}/command"]
    return is_script and _has_no_links(os.path.dirname(shard))


@lru_cache(maxsize=16)
def _has_no_links(path: str) -> bool:
    return os.path.realpath(path) == path
