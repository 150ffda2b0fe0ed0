"""Acts on the scheduler's jobs, always after the ledger has agreed that this engine is the current one."""

import os
import shlex
import shutil
import time
from contextlib import suppress
from typing import NamedTuple

from hpcwdl import boot
from hpcwdl.engine.book import Book
from hpcwdl.engine.census import Census
from hpcwdl.engine.context import Context
from hpcwdl.scheduler.protocol import Full, Job, Placement, Refused, Start, Unreachable
from hpcwdl.store import ledger
from hpcwdl.store.files import mark, publish, publish_record
from hpcwdl.store.folder import plain_name
from hpcwdl.store.manifest import Manifest
from hpcwdl.store.tally import JobTally


class Script(NamedTuple):
    command: list[str]
    text: str


class Jobs:
    def __init__(self, context: Context, book: Book, census: Census) -> None:
        self._context = context
        self._book = book
        self._census = census
        self._last_submission = max((job.time for job in book.tally.jobs.values()), default=0.0)
        self.rehearsed: list[Script] = []

    def next_name(self, label: str) -> str:
        return self._context.job_name(plain_name(label), self._book.tally.job_count)

    def submit_array(self, manifest: Manifest, max_parallel: int | None, avoid: tuple[str, ...]) -> None:
        """Raises what the scheduler's `submit` does."""
        number, name, size = self._book.tally.job_count, manifest.name, manifest.elements
        folder = self._context.run.job(number)
        job = Job(name, folder.script, folder.path, manifest.placement, size, max_parallel, avoid_nodes=avoid)
        intent = ledger.Submitting(number, name, manifest.queue, size, max_parallel, manifest.home)
        self._submit(intent, job, manifest)

    def submit_helper(self, placement: Placement, start: Start) -> JobTally:
        number, name = self._book.tally.job_count, self.next_name("helper")
        folder = self._context.run.job(number)
        job = Job(name, folder.script, folder.path, placement, start=start, requeue=True)
        self._submit(ledger.Submitting(number, name), job, None)
        return self._book.tally.jobs[number]

    def _submit(self, intent: ledger.Submitting, job: Job, manifest: Manifest | None) -> None:
        script = self._render(intent, job)
        folder = self._context.run.job(intent.job)
        self._book.decide(intent)
        self._book.commit()
        os.makedirs(folder.path, exist_ok=True)
        if manifest:
            publish_record(folder.manifest, manifest)
        publish(folder.script, os.fsencode(script.text), mode=0o777)
        publish(folder.command, os.fsencode(shlex.join(script.command) + "\n"))
        if self._context.rehearsal:
            self.rehearsed.append(script)
            self._census.count_submitted(intent.elements)
            return
        interval = self._context.site.limits.submit_interval
        time.sleep(min(interval, max(0, self._last_submission + interval - time.time())))
        self._last_submission = time.time()
        try:
            job_id = self._context.scheduler.submit(job)
        except (Refused, Full):
            self._book.decide(ledger.Closed(intent.job))
            shutil.rmtree(folder.path, ignore_errors=True)
            raise
        except Unreachable as error:
            self._census.unreachable = str(error)
            self._census.soon()
            raise
        self._book.decide(ledger.Submitted(intent.job, job_id))
        self._census.count_submitted(intent.elements)

    def _render(self, intent: ledger.Submitting, job: Job) -> Script:
        from hpcwdl.site.templates import render

        is_helper = intent.queue is None
        module = "hpcwdl.engine.helper" if is_helper else "hpcwdl.node.element"
        text = render(
            "helper.sbatch.j2" if is_helper else "array.sbatch.j2",
            self._context.site.templates,
            directives=self._context.scheduler.directives(job),
            command=boot.command(module, self._context.run.path, self._context.info.token, str(intent.job)),
            job=job,
            placement=job.placement,
        )
        return Script(self._context.scheduler.command(job), text)

    def trim(self, job: JobTally) -> None:
        """Cancel its pending elements. The mark comes first, so that nobody takes it for the user's doing."""
        self._book.commit()
        mark(self._context.run.job(job.intent.job).trimmed)
        job.trimmed = True
        self._cancel(job, pending_only=True)

    def cancel(self, job: JobTally) -> None:
        self.shut_out(job)
        self._cancel(job, pending_only=False)

    def shut_out(self, job: JobTally) -> None:
        """Any of its elements that starts from now on exits at once."""
        self._book.commit()
        with suppress(FileNotFoundError):
            mark(self._context.run.job(job.intent.job).closed)

    def _cancel(self, job: JobTally, *, pending_only: bool) -> None:
        # The next poll shows whether it worked.
        with suppress(Unreachable):
            if job.ref:
                self._context.scheduler.cancel(job.ref, pending_only=pending_only)
