"""Ways to step an engine from the user's side: until the run ends, or once."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from hpcwdl import boot
from hpcwdl.engine.context import Context
from hpcwdl.engine.engine import STANDBY_SECONDS, Engine
from hpcwdl.errors import BadInput, HpcwdlError
from hpcwdl.frontend import Notify
from hpcwdl.report.status import Status, summarise
from hpcwdl.scheduler.protocol import Start, Unreachable
from hpcwdl.store import lease, ledger
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.reader import RunReader

Watch = Callable[[Status], None]

_WATCH_BUSY_SECONDS = 0.2
_WATCH_QUIET_SECONDS = 5
_LONGEST_STANDBY = 600
_MARGIN = 30
_RETRY_SECONDS = 5
_PASS_PATIENCE = 5


def has_result(run: RunFolder) -> bool:
    return os.path.exists(run.outputs) or os.path.exists(run.error)


class _Watcher:
    def __init__(self, watch: Watch | None) -> None:
        self._watch = watch
        self._shown = self._took = 0.0

    def offer(self, heard: float, status: Callable[[], Status]) -> None:
        now = time.time()
        pause = _WATCH_BUSY_SECONDS if heard > self._shown else _WATCH_QUIET_SECONDS
        if self._watch and now - self._shown > pause + 20 * self._took:
            self._watch(status())
            self._shown, self._took = now, time.time() - now


def attend(engine: Engine, watch: Watch | None, *, guarded: bool = False) -> Status:
    """Step until the run ends. A helper job, put off again and again, stands by in case we are killed."""
    watcher, began = _Watcher(watch), time.time()
    armed = guarded and engine.alarm.sleeper() is not None
    put_off_until = began + STANDBY_SECONDS - _MARGIN if guarded else 0
    if engine.tally.state:
        engine.step()  # its last engine may have died while winding it up
    while not engine.tally.state:
        now = time.time()
        if now >= put_off_until or (armed and not engine.alarm.sleeper()):
            delay = round(min(max(3 * (now - began), STANDBY_SECONDS), _LONGEST_STANDBY))
            armed = engine.alarm.set(Start(delay=delay), "anything")
            put_off_until = now + (delay - _MARGIN if armed else _MARGIN)
        engine.step()
        if not engine.tally.state:
            watcher.offer(engine.heard, engine.status)
            engine.nap()
    return engine.status()


def follow(run: RunFolder, notify: Notify, watch: Watch | None) -> Status:
    """Stay until the run ends, moving it on whenever nobody else does."""
    complaint = ""
    while True:
        try:
            context = Context(run, notify)
            if status := _look_on(context, watch):
                return status
            with Engine(context) as engine:
                return attend(engine, watch)
        except ledger.Superseded:
            continue
        except (OSError, Unreachable) as error:
            if not os.path.exists(run.info):
                raise HpcwdlError(f"the run's folder is gone: {run.path}") from None
            if str(error) != complaint:
                notify(f"cannot move the run on for now, and will keep trying: {error}")
            complaint = str(error)
            time.sleep(_RETRY_SECONDS)


def _look_on(context: Context, watch: Watch | None) -> Status | None:
    """Watch another process at work. None once it is this one's turn."""
    run, watcher, heard = context.run, _Watcher(watch), time.time()

    def is_our_turn() -> bool:
        return context.obstacle is None and not lease.is_held(run)

    if is_our_turn() and not has_result(run):
        return None
    reader = RunReader(run)
    while not (reader.tally.state and has_result(run)):
        if is_our_turn():
            return None
        if moved := context.info.displacement(run):
            raise BadInput(f"run {context.info.id} cannot be followed here: {moved}")
        watcher.offer(heard, lambda: summarise(run, context.info, reader.tally))
        time.sleep(min(0.1 + (time.time() - heard) / 30, 1))
        if reader.read_ledger() | reader.read_journals():
            heard = time.time()
        reader.tally.successes.clear()
    return summarise(run, context.info, reader.tally)


def pass_over(engine: Engine, seconds: float) -> bool:
    """Do what can be done in about `seconds`, and leave the rest to a helper job. False if none comes."""
    deadline = time.time() + seconds
    engine.ensure_standby()
    engine.step(gather=False)
    while (
        not engine.tally.state
        and engine.due < min(deadline, time.time() + _PASS_PATIENCE)
        and time.time() < deadline
    ):
        engine.nap()
        engine.step(gather=False)
    if engine.tally.state:
        return True
    engine.save()
    armed = engine.set_alarm()
    engine.hand_over()
    return armed


def move_on(context: Context, seconds: float) -> bool:
    """One pass, unless another process is at it. False if nothing will carry the run on afterwards."""
    if not lease.is_held(context.run):
        with suppress(ledger.Superseded), Engine(context) as engine:
            return pass_over(engine, seconds)
    return True


def start_in_background(context: Context) -> None:
    """For a local run, and for one whose helper job cannot be submitted yet."""
    with open(context.run.driver_log, "ab") as log:
        subprocess.Popen(
            boot.command("hpcwdl.engine.background", context.run.path, "stay"),
            env=context.environment,
            cwd=context.run.path,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
