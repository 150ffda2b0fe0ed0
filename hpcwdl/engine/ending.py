"""Ends a run: its result file, the notify command, and what it leaves in the queue and on disk."""

import os
import subprocess
import time
from contextlib import suppress

import msgspec

from hpcwdl.engine.book import Book
from hpcwdl.engine.context import Context
from hpcwdl.engine.feed import Feed
from hpcwdl.errors import ErrorType
from hpcwdl.report.error_json import error_document, run_reason
from hpcwdl.store import ledger
from hpcwdl.store.files import mark
from hpcwdl.store.tally import Tally

_NOTIFY_SECONDS = 60


def decide_end(context: Context, book: Book, feed: Feed) -> None:
    run, info, tally = context.run, context.info, book.tally
    outputs = None if tally.failed or tally.faults or tally.stopped else feed.plan.outputs()
    feed.record_faults()
    if outputs is not None and (missing := _missing_outputs(context, feed, tally)):
        more = f" and {len(missing) - 1:,} more are" if len(missing) > 1 else " is"
        book.decide(ledger.Faulted(f"the output {missing[0]}{more} gone; resubmit makes it again"))
        outputs = None
    if outputs is not None:
        book.decide(ledger.Ended("succeeded"))
        book.publish(run.outputs, [msgspec.json.format(msgspec.json.encode(outputs)), b"\n"])
    else:
        book.decide(ledger.Ended("cancelled" if _was_cancelled(tally) else "failed"))
        feed.plan.stopped(lambda: msgspec.json.decode(b"".join(error_document(run, info, tally))))
        book.publish(run.error, error_document(run, info, tally))
    book.commit()


def _missing_outputs(context: Context, feed: Feed, tally: Tally) -> list[str]:
    """A file that a node has just written may take a moment to show here."""
    own = f"{context.run.path}/"
    missing = [path for path in feed.plan.output_paths() if path.startswith(own) or not tally.keep_finished]
    deadline, pause = time.monotonic() + context.site.limits.filesystem_delay * context.on_slurm, 0.1
    while (missing := [path for path in missing if not os.path.exists(path)]) and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 2))
        for folder in set(map(os.path.dirname, missing)):
            with suppress(OSError):
                os.listdir(folder)  # makes an NFS client forget that a name was not there
    return missing


def _was_cancelled(tally: Tally) -> bool:
    if tally.stopped:
        return tally.stopped.cancelled
    causes = {failed.failure.error_type for failed in tally.failed.values()}
    return causes == {ErrorType.CANCELLED} and not tally.faults


def announce(context: Context, tally: Tally) -> None:
    """Safe to repeat."""
    if mark(context.run.announced(tally.epoch)) and context.site.notify:
        _run_notify_command(context, tally)


def drop_environment(context: Context, tally: Tally) -> None:
    """The last thing done: while the file is there, cron takes the tidying up for unfinished."""
    if tally.state == "succeeded":
        with suppress(FileNotFoundError):
            os.unlink(context.run.environment)


def _run_notify_command(context: Context, tally: Tally) -> None:
    facts = {
        "HPCWDL_RUN": context.run.path,
        "HPCWDL_RUN_ID": context.info.id,
        "HPCWDL_STATE": str(tally.state),
        "HPCWDL_REASON": "" if tally.state == "succeeded" else run_reason(context.info, tally),
    }
    try:
        subprocess.run(
            context.site.notify,
            env=context.environment | facts,
            cwd=context.run.path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            timeout=_NOTIFY_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError:
        context.notify(f"the notify command {context.site.notify[0]} failed or did not end in time")
    except OSError as error:
        context.notify(f"the notify command cannot be started: {error}")
