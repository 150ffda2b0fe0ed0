"""`hpcwdl debug`: preparing a trial of one shard, and passing its logs on while it runs."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from hpcwdl import boot
from hpcwdl.debug.process import TrialSpec, result_file, spec_file
from hpcwdl.errors import BadInput, HpcwdlError
from hpcwdl.frontend import Notify
from hpcwdl.model import Allocation, Failure, Json
from hpcwdl.report.as_dict import AsDict
from hpcwdl.report.keys import select
from hpcwdl.report.logs import STREAMS, LogPaths, LogPiece, read_new
from hpcwdl.report.safe_text import with_label
from hpcwdl.scheduler.environment import scrub
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.site.lookup import node_settings
from hpcwdl.site.settings import Site
from hpcwdl.store.files import read_record, write_record
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.history import History
from hpcwdl.store.info import read_environment, read_info
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import AttemptSpec
from hpcwdl.store.reader import RunReader
from hpcwdl.units import show_size

_POLL_SECONDS = 0.1


class Trial(Struct, AsDict):
    """The result of running one shard with `debug`."""

    key: str
    folder: str  # laid out as a shard's; it is the caller's to remove
    failure: Failure | None
    outputs: dict[str, Json]


def debug_shard(
    run: RunFolder,
    key: str | None,
    shell: bool,
    dir: str | os.PathLike[str] | None,
    notify: Notify,
    watch: Callable[[LogPiece], None] | None,
) -> Trial:
    """Run a shard as its last attempt ran, or open a shell in the place of its command."""
    spec, placement, granted, reason = _last_attempt(run, key)
    if not spec.shard.is_task:
        raise BadInput(f"{spec.shard.key} only moves files, and has no command to try; see `hpcwdl errors`")
    folder = ShardFolder(_scratch_folder(run, dir))
    allocation = _allocation_here(placement, granted)
    shard = replace(spec.shard, details={**spec.shard.details, "deliver": False})
    settings = node_settings(read_record(run.settings, Site), placement.partition)
    # Of a TES task's executors, those before the one that failed run as usual.
    executor = re.match(r"executors\[(\d+)\] ", reason)
    shell_at = None if not shell else int(executor[1]) if executor else 0
    write_record(
        spec_file(folder), TrialSpec(replace(spec, shard=shard), allocation, settings, shell_at), 0o600
    )
    share = f"{allocation.cpu} CPU{'s' * (allocation.cpu != 1)} and {show_size(allocation.memory)}"
    notify(f"Trying {with_label(shard.key, shard.label)} on this machine, telling it that it has {share}")
    process = subprocess.Popen(
        boot.command("hpcwdl.debug.process", run.path, folder.path), env=_environment(run)
    )
    _run_to_end(process, LogPaths(shard.key, folder.stdout, folder.stderr), watch, shell)
    try:
        result = read_record(result_file(folder), Finished)
    except FileNotFoundError:
        raise HpcwdlError(f"the trial was stopped; its files are in {folder.path}") from None
    return Trial(shard.key, folder.path, result.failure, result.outputs)


def _last_attempt(run: RunFolder, key: str | None) -> tuple[AttemptSpec, Placement, Allocation | None, str]:
    """The shard's last attempt, its placement and allocation, and the reason if it failed."""
    info, state = read_info(run), RunReader(run).state
    wanted = select(key, run, state)
    if failed := next(iter(wanted.failures(state)), None):
        if failed.placement is None or (info.containers and failed.shard.images and not failed.images):
            raise HpcwdlError(f"{failed.shard.key} never became ready to run: {failed.failure.reason}")
        spec = AttemptSpec(failed.shard, "", "", failed.tries, failed.images)
        return spec, failed.placement, failed.allocation, failed.failure.reason
    if not key:
        raise BadInput("no shard has failed; name the one to try")
    matches = [
        past
        for past in History(run).attempts()
        if past.spec.shard.is_task and wanted.matches(past.spec.shard.key)
    ]
    if not matches:
        raise BadInput(f"this run has not queued a shard {key}; `hpcwdl status` shows what it has")
    last = next(past for past in reversed(matches) if past.spec.shard.key == matches[0].spec.shard.key)
    return last.spec, last.placement, last.granted, ""


def _scratch_folder(run: RunFolder, wanted: str | os.PathLike[str] | None) -> str:
    if wanted is None:
        return os.path.realpath(tempfile.mkdtemp(prefix="hpcwdl-debug-"))
    path = os.path.realpath(wanted)
    if f"{path}/".startswith(f"{run.path}/"):
        raise BadInput(f"--dir: {wanted} lies in the run's folder; choose a place outside it")
    if os.path.exists(path) and (not os.path.isdir(path) or os.listdir(path)):
        raise BadInput(f"--dir: {wanted} is not an empty folder")
    os.makedirs(path, exist_ok=True)
    return path


def _allocation_here(placement: Placement, granted: Allocation | None) -> Allocation:
    """The figures that the attempt saw, so that its command comes out the same."""
    count = len(granted.gpu_ids) if granted else placement.gpus
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return Allocation(
        cpu=(granted or placement).cpu,
        memory=(granted or placement).memory,
        source="local",
        gpu_ids=tuple(visible.split(",")[:count] if visible else map(str, range(count))),
        node=os.uname().nodename,
        partition=placement.partition,
    )


def _environment(run: RunFolder) -> dict[str, str]:
    """The run's environment, but with this terminal's TERM and, under srun, this job's variables."""
    portable = scrub(os.environ)
    present = {name: value for name, value in os.environ.items() if name not in portable or name == "TERM"}
    return scrub(read_environment(run)) | present


def _run_to_end(
    process: subprocess.Popen[bytes], logs: LogPaths, watch: Callable[[LogPiece], None] | None, shell: bool
) -> None:
    offsets = dict.fromkeys(STREAMS, 0)
    # In a shell, Ctrl-C is the shell's.
    expected = (subprocess.TimeoutExpired, KeyboardInterrupt) if shell else (subprocess.TimeoutExpired,)
    try:
        while process.returncode is None:
            with suppress(*expected):
                process.wait(None if shell else _POLL_SECONDS)
            if watch:
                for piece in read_new(logs, offsets):
                    watch(piece)
    finally:
        process.terminate()
        process.wait()
