"""The policies of `wait`, `submit` and cron, and how any policy leaves the run to a helper job."""

import math
import os
import subprocess
import time
from collections.abc import Callable

from hpcwdl import boot, log, timing
from hpcwdl.engine.context import Context
from hpcwdl.engine.driver import Engine, Policy
from hpcwdl.engine.fresh_view import refresh_results
from hpcwdl.engine.helper_schedule import MOST_DEATHS, next_start, pending_helper, wake_helper
from hpcwdl.errors import BadInput
from hpcwdl.report.status import Status, summarise
from hpcwdl.scheduler.protocol import Start
from hpcwdl.store import ledger
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.instructions import WakeOn
from hpcwdl.store.lease import LeaseWatch
from hpcwdl.store.reader import RunReader
from hpcwdl.store.visibility import refresh_folder

Watch = Callable[[Status], None]


def has_result(run: RunFolder) -> bool:
    refresh_folder(run.path)
    return os.path.exists(run.outputs) or os.path.exists(run.error)


class WaitPolicy(Policy):
    """Stays until the run ends, and moves it on whenever no other process does.

    It keeps postponing a helper job, which starts only if this process is killed.
    """

    author = "wait"

    def __init__(self, watch: Watch | None = None) -> None:
        self.status: Status  # the run's last, once `drive` has returned
        self._watch = watch
        self._began = time.monotonic()
        self._shown, self._showing_took = -math.inf, 0.0
        self._last_error = ""
        self._has_helper, self._put_off_at = False, 0.0

    def wait_until_needed(self, context: Context) -> bool:
        lease = LeaseWatch(context.run)
        return self._watch_until(context, lambda: not lease.is_held())

    def on_read_only(self, context: Context, reason: str) -> None:
        if context.info.displacement(context.run):
            raise BadInput(f"run {context.info.id} cannot be followed here: {reason}")
        context.notify(f"only watching the run, since {reason}")
        self._watch_until(context, lambda: False)

    def _watch_until(self, context: Context, is_needed: Callable[[], bool]) -> bool:
        """Show the run's progress without changing it. True once `is_needed`; False if the run ends first."""
        run, last_news = context.run, time.monotonic()
        if is_needed() and not has_result(run):
            return True
        reader = RunReader(run)
        while not (reader.state.outcome and has_result(run)):
            if is_needed():
                return True
            self._show(time.monotonic() - last_news, lambda: summarise(run, context.info, reader.state))
            time.sleep(min(0.1 + (time.monotonic() - last_news) * timing.SLEEP_GROWTH, timing.SLEEP_LONGEST))
            if reader.read_ledger() | reader.read_journals():
                last_news = time.monotonic()
            reader.state.forget_successes()
        self.status = summarise(run, context.info, reader.state)
        refresh_results(run, context.info, succeeded=reader.state.outcome == "succeeded")
        return False

    def begin(self, engine: Engine) -> None:
        # A helper job that this engine has just submitted need not be postponed yet.
        job = pending_helper(engine.state)
        self._has_helper = (
            job is not None and job.since >= engine.transaction.clock.opened and job.id is not None
        )
        self._put_off_at = engine.now() + (timing.STANDBY_FIRST - timing.STANDBY_MARGIN) * self._has_helper
        self._keep_standby(engine)
        engine.helpers.keep_reserve(is_wanted=False)

    def should_stay(self, engine: Engine) -> bool:
        self._keep_standby(engine)
        self._show(0 if engine.awaits_transfers else engine.now() - engine.last_news, engine.status)
        return True

    def _keep_standby(self, engine: Engine) -> None:
        now, state = engine.now(), engine.state
        if not state.outcome and (
            now >= self._put_off_at or (self._has_helper and not pending_helper(state))
        ):
            age = time.monotonic() - self._began
            delay = round(min(max(3 * age, timing.STANDBY_FIRST), timing.STANDBY_LONGEST))
            self._has_helper = engine.helpers.schedule(
                Start(delay=delay), "anything", "in case `wait` is killed"
            )
            self._put_off_at = now + (
                delay - timing.STANDBY_MARGIN if self._has_helper else timing.STANDBY_MARGIN
            )

    def leave(self, engine: Engine) -> bool:
        self.status, context = engine.status(), engine.context
        refresh_results(context.run, context.info, succeeded=engine.state.outcome == "succeeded")
        return False

    def should_retry(self, context: Context, error: Exception) -> bool:
        with log.tolerating("read the settings again", OSError):
            context.read_settings()  # `resubmit` may have changed them
        if not isinstance(error, ledger.Superseded):
            if str(error) != self._last_error:
                context.notify(f"cannot move the run on for now, and will keep trying: {error}")
            self._last_error = str(error)
            time.sleep(timing.RETRY_PAUSE)
        return True

    def _show(self, quiet_for: float, status: Callable[[], Status]) -> None:
        now = time.monotonic()
        pause = timing.WATCH_BUSY if now - quiet_for > self._shown else timing.WATCH_QUIET
        if self._watch and now - self._shown > pause + 20 * self._showing_took:
            self._watch(status())
            self._shown, self._showing_took = now, time.monotonic() - now


class PassPolicy(Policy):
    """Cron's policy: does what can be done in a few seconds, and leaves the rest to a helper job."""

    author, gathers = "cron", False

    def __init__(self) -> None:
        self._deadline = time.monotonic() + timing.PASS
        self.is_carried_on = True  # by a helper job or another process, once `drive` has returned

    def wait_until_needed(self, context: Context) -> bool:
        return not LeaseWatch(context.run).is_surely_held()

    def on_read_only(self, context: Context, reason: str) -> None:
        """Do nothing, since cron on another cluster may share this one's home folder."""

    def begin(self, engine: Engine) -> None:
        engine.helpers.ensure_pending()

    def should_stay(self, engine: Engine) -> bool:
        left = self._deadline - time.monotonic()
        # The next pass may be on another host, where the time in between would not count.
        if engine.waits_for_time and not engine.jobs.limits.uses_helper:
            return left + engine.context.site.limits.filesystem_delay > 0
        return left > 0 and engine.due - engine.now() < min(left, timing.PASS_PAUSE)

    def leave(self, engine: Engine) -> bool:
        if not engine.state.outcome:
            self.is_carried_on = engine.state.helpers.deaths < MOST_DEATHS and set_next_helper(engine)
            save_and_release(engine)
        if not self.is_carried_on:
            self.leave_without_helper(engine)
        return False

    def leave_without_helper(self, engine: Engine) -> None:
        """Do nothing, since cron will make another pass."""

    def should_retry(self, context: Context, error: Exception) -> bool:
        if isinstance(error, OSError):
            raise error
        self.is_carried_on = isinstance(error, ledger.Superseded)
        return False


class SubmitPolicy(PassPolicy):
    """The one step of `submit` and `resubmit` without --wait."""

    author = "submit"

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.submits = context.on_slurm  # a local run's elements are the background process's to start

    def should_stay(self, engine: Engine) -> bool:
        return False

    def leave_without_helper(self, engine: Engine) -> None:
        context = engine.context
        if context.on_slurm and (engine.helpers.refusal or not engine.jobs.limits.uses_helper):
            why = f" ({engine.helpers.refusal})" if engine.helpers.refusal else ""
            context.notify(
                f"no helper job runs here{why}; `hpcwdl wait` or cron's `resubmit --all` moves the run on"
            )
            return
        if context.on_slurm:
            why = engine.poller.unreachable or "your job quota is full"
            context.notify(
                f"{why}; a background process keeps trying until the run's helper job is submitted"
            )
        start_in_background(context)

    def should_retry(self, context: Context, error: Exception) -> bool:
        if not isinstance(error, ledger.Superseded):
            context.notify(f"submitting was cut short, and `hpcwdl wait` moves the run on: {error}")
        return False


def set_next_helper(engine: Engine) -> bool:
    """Schedule a helper job for when there may be work to do. False if none will come."""
    # Room in a quota, or another run's end, is not worth a helper job every few seconds.
    now, held_up = engine.now(), bool(engine.blocked or engine.jobs.held_up)
    due = now if engine.waits_for_time else math.inf if held_up else engine.due
    start = next_start(
        engine.state,
        engine.poller.answer,
        now,
        due=due,
        is_held_up=held_up or engine.jobs.lacks_elements or engine.transfers.depend_on_a_host,
    )
    wake_on: WakeOn = "results" if engine.results_matter else "trouble"
    if start.after_any:
        is_set = engine.helpers.schedule(start, wake_on, f"when an array ends, on {wake_on}, or by a timer")
    else:
        is_set = engine.helpers.schedule(start, "anything", f"to look again in {start.delay} s")
    engine.helpers.keep_reserve(is_wanted=is_set and not engine.jobs.held_up)
    return is_set


def save_and_release(engine: Engine, *, may_return: bool = False) -> bool:
    """Save a snapshot and give up the lease. True if this process should return for news that just came.

    Unless it `may_return`, such news wakes the helper job.
    """
    engine.save()
    has_news = engine.release() and not engine.state.outcome
    if has_news and not may_return:
        wake_helper(engine.context)
    return has_news and may_return


def start_in_background(context: Context) -> None:
    """Leave a process running, for a local run or one whose helper job cannot be submitted yet."""
    with open(context.run.background_log, "ab") as output:
        subprocess.Popen(
            boot.command("hpcwdl.engine.background", context.run.path, "stay"),
            env=context.environment,
            cwd=context.run.path,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
