"""Keeps `submit` and `resubmit` in the foreground while their host fetches."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from hpcwdl import log, timing
from hpcwdl.engine.context import Context
from hpcwdl.engine.driver import Engine, drive
from hpcwdl.engine.fetchers import HostFetchers
from hpcwdl.engine.policies import PassPolicy, Watch, has_result
from hpcwdl.report.status import summarise
from hpcwdl.store.lease import LeaseWatch
from hpcwdl.store.reader import RunReader
from hpcwdl.transfer.lists import Transfer


@contextmanager
def fetching_here(context: Context, foreseen: Sequence[Transfer], watch: Watch | None) -> Iterator[None]:
    """Within the block, engines may start fetchers on this host. Leaving the block waits for them."""
    context.host_fetchers = HostFetchers(context, foreseen)
    with closing(context.host_fetchers) as here:
        yield
        if here.are_running and not has_result(context.run):
            _Follower(context, here, watch).follow()


class _Follower:
    """Shows the fetchers' progress, and submits shards as their files arrive.

    The run does not depend on it: a helper job is pending throughout, and a job would fetch the rest.
    """

    def __init__(self, context: Context, here: HostFetchers, watch: Watch | None) -> None:
        self._context, self._here, self._watch = context, here, watch
        self._reader = RunReader(context.run)
        self._began = time.monotonic()
        self._show_at = self._began + timing.FETCHING_SHOWN_AFTER

    def follow(self) -> None:
        context, here = self._context, self._here
        news_at, pass_at = math.inf, self._began
        while (here.are_running or news_at < math.inf) and not has_result(context.run):
            time.sleep(timing.FETCHER_SLEEP)
            now = time.monotonic()
            # A local run has a process of its own, which reads the news by itself.
            news_at = min(news_at, now) if here.look() and context.on_slurm else news_at
            if news_at < math.inf and (now >= pass_at or not here.are_running):
                if not LeaseWatch(context.run).is_held():
                    news_at = math.inf
                    with log.tolerating("move the run on", OSError):
                        drive(context, _AfterFetchingPolicy(self._show))
                    pause = min(1 + (now - self._began) / 10, timing.GATHERING_LONGEST)
                    pass_at = time.monotonic() + pause
                elif now > news_at + timing.FETCHING_NEWS_READ:
                    news_at = math.inf
            self._show()

    def _show(self) -> None:
        if self._watch and (now := time.monotonic()) >= self._show_at:
            reader = self._reader
            reader.read_ledger()
            reader.read_journals()
            reader.state.forget_successes()
            self._watch(summarise(self._context.run, self._context.info, reader.state))
            self._show_at = now + timing.FETCHER_BEAT + 20 * (time.monotonic() - now)


class _AfterFetchingPolicy(PassPolicy):
    """Submits the shards whose files have come."""

    author = "submit"

    def __init__(self, show: Callable[[], None]) -> None:
        super().__init__()
        self._show = show

    def wait_until_needed(self, context: Context) -> bool:
        return True

    def should_stay(self, engine: Engine) -> bool:
        self._show()
        return super().should_stay(engine)
