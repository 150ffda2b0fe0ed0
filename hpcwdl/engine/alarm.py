"""Keeps one helper job pending, set to start when the run may next need moving on."""

import os
import time
from contextlib import suppress

from hpcwdl.engine import quota
from hpcwdl.engine.book import Book
from hpcwdl.engine.census import Census
from hpcwdl.engine.context import Context
from hpcwdl.engine.inquest import Inquest
from hpcwdl.engine.jobs import Jobs
from hpcwdl.errors import ShardError
from hpcwdl.scheduler.protocol import Full, Refused, Start, Unreachable
from hpcwdl.store.files import publish_record, unique_name
from hpcwdl.store.manifest import Sleeper, WakeOn
from hpcwdl.store.tally import JobTally

# Helper jobs that die one after another will go on dying.
MOST_DEATHS = 10


class Alarm:
    def __init__(self, context: Context, book: Book, census: Census, jobs: Jobs, inquest: Inquest) -> None:
        self._context = context
        self._book = book
        self._census = census
        self._jobs = jobs
        self._inquest = inquest
        self._refusal: str | None = None

    @property
    def refusal(self) -> str | None:
        """Why no helper job will ever run."""
        return self._refusal or self._inquest.stuck_helper

    def sleeper(self) -> JobTally | None:
        helpers = (job for job in reversed(self._book.tally.jobs.values()) if job.intent.queue is None)
        return next((job for job in helpers if not job.closed and not job.awake), None)

    def set(self, start: Start, wake_on: WakeOn) -> bool:
        """True if a helper job will come."""
        # Elements must not go by an earlier sleep: hurrying a job that has been requeued since makes it fail.
        with suppress(FileNotFoundError):
            os.unlink(self._context.run.sleeper)
        if self.refusal or not self._context.uses_helper:
            return False
        try:
            job = self._reschedule(start) or self._submit(start)
        except (Refused, ShardError) as error:
            self._refusal = str(error)
            return False
        except (Full, Unreachable):
            return False
        self._book.commit()
        if job is None or job.ref is None:
            return False
        if job.requeued:
            return True
        # The longer a run has gone on, the less a few seconds matter and the more a helper job a shard would.
        pause = min(60, (time.time() - self._book.tally.opened) / 30)
        sleeper = Sleeper(job.ref, job.intent.job, unique_name(), wake_on, time.time() + pause)
        publish_record(self._context.run.sleeper, sleeper)
        return True

    def _reschedule(self, start: Start) -> JobTally | None:
        job = self.sleeper()
        if job and job.ref and not job.requeued and not self._context.scheduler.reschedule(job.ref, start):
            # It has either started, and will take over, or is gone.
            self._inquest.poll()
            if self._census.unreachable:
                raise Unreachable(self._census.unreachable)
        return self.sleeper()

    def _submit(self, start: Start) -> JobTally | None:
        if self._context.job_limits and time.time() - self._census.taken > 1:
            self._census.take()
        busy = self._census.has_elements(self._book.tally)
        if self._census.unreachable or not quota.fits_a_helper(
            self._context, self._census, has_elements=busy
        ):
            return None
        return self._jobs.submit_helper(self._context.placer.place_helper(), start)
