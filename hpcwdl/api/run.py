"""A submitted run: looking at it, waiting for it, stopping it and running its failures again."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from hpcwdl import log
from hpcwdl.api import view
from hpcwdl.api.admission import check_resubmission
from hpcwdl.api.documents import PathLike, ignore
from hpcwdl.api.edits import notice_of_edits
from hpcwdl.api.options import read_memory, read_time
from hpcwdl.api.publishing import begin_publishing
from hpcwdl.engine import control
from hpcwdl.engine.context import Context
from hpcwdl.engine.control import cancel_jobs
from hpcwdl.engine.driver import drive
from hpcwdl.engine.fetching_here import fetching_here
from hpcwdl.engine.helper_schedule import wake_helper
from hpcwdl.engine.policies import WaitPolicy, Watch
from hpcwdl.errors import BadInput, HpcwdlError
from hpcwdl.frontend import Notify
from hpcwdl.model import Json
from hpcwdl.report.error_json import error_document
from hpcwdl.report.status import State, Status, summarise
from hpcwdl.scheduler.connect import has_slurm
from hpcwdl.site.admission import connect_slurm
from hpcwdl.site.loading import CHOICES, load_site
from hpcwdl.site.settings import Site
from hpcwdl.store import registry
from hpcwdl.store.files import read_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import is_own, read_info
from hpcwdl.store.notes import late_remarks
from hpcwdl.store.reader import RunReader
from hpcwdl.store.visibility import read_fresh
from hpcwdl.transfer.lists import TransferFolder

if TYPE_CHECKING:  # imported when used, so that a waiting process stays small
    from hpcwdl.debug.trial import Trial
    from hpcwdl.report.figures import Figures
    from hpcwdl.report.logs import LogPaths, LogPiece
    from hpcwdl.report.provenance import Provenance
    from hpcwdl.report.trace import TraceRow
    from hpcwdl.results.clean import Cleaned
    from hpcwdl.results.collect import Collected
    from hpcwdl.results.partial import PartialOutputs


class Run:
    """A submitted run, from `submit` or `open_run`. It keeps no state: each method reads the run's folder."""

    def __init__(self, folder: RunFolder) -> None:
        self.info = read_info(folder)
        self._is_own = is_own(folder, self.info)
        self.folder = folder if self._is_own else RunFolder(folder.path, read_only=True)
        if self.folder.is_shared and not os.access(self.folder.ledger, os.R_OK | os.X_OK):
            why = "hpcwdl 0.1 made it" if self.info.format == 1 else f"you may not read {self.folder.shared}"
            raise HpcwdlError(f"only its owner can open the run {folder.path}, since {why}")
        self.path = folder.path
        self.id = self.info.id

    def __repr__(self) -> str:
        return f"<Run {self.id} in {self.path}>"

    def site(self) -> Site:
        return read_record(self.folder.settings, Site)

    def look(self) -> view.RunView:
        """The run's state, its jobs and what holds it up. It changes nothing."""
        return view.look(self.folder) if self._is_own else view.RunView(RunReader(self.folder).state, [], [])

    def status(self) -> Status:
        """Progress per call. While the run has jobs, this asks the scheduler once why they are pending."""
        state, jobs, notes = self.look()
        return summarise(self.folder, self.info, state, jobs, [*notes, *late_remarks(self.folder)])

    def wait(self, watch: Watch | None = None, notify: Notify | None = None) -> Status:
        """Stay until the run ends; `watch` is given its status as it changes."""
        if self.info.user == os.getuid():  # any other user only watches
            self._require_own()
        with self.interruptible(notify or ignore):
            drive(Context(self.folder, notify or ignore), policy := WaitPolicy(watch))
        return policy.status

    def outputs(self, *, partial: bool = False) -> dict[str, Json]:
        """The content of outputs.json. Raises HpcwdlError unless the run has succeeded.

        With `partial`, whatever its state: what is finished so far, with None for the rest.
        """
        from hpcwdl.results.locations import relocated

        try:
            content = msgspec.json.decode(read_fresh(self.folder.outputs))
            return dict(relocated(content, self.folder, self.info))
        except FileNotFoundError:
            if partial:
                return self._so_far(None).outputs
            state = self.look().state.outcome
            advice = f"{state}; see `hpcwdl errors`" if state else "is still going; see `hpcwdl wait`"
            advice += ", or add --partial for what has finished"
            raise HpcwdlError(
                f"run {self.id} has no outputs: it {'was ' * (state == 'cancelled')}{advice}"
            ) from None

    def _so_far(self, final: dict[str, Json] | None) -> "PartialOutputs":
        from hpcwdl.results.partial import partial_outputs

        return partial_outputs(self.folder, self.info, RunReader(self.folder).state, final)

    def errors(self) -> dict[str, Json]:
        """The error JSON; for a run that is still going, of what has failed so far."""
        return dict(msgspec.json.decode(b"".join(error_document(self.folder, self.info, self.look().state))))

    def logs(self, key: str | None = None, attempt: int | None = None) -> "LogPaths":
        """The log files of a shard's last attempt, or of the given one, counted from 0."""
        from hpcwdl.report.logs import find_logs

        return find_logs(self.folder, key, attempt)

    def debug(
        self,
        key: str | None = None,
        *,
        shell: bool = False,
        dir: PathLike | None = None,
        notify: Notify | None = None,
        watch: "Callable[[LogPiece], None] | None" = None,
    ) -> "Trial":
        """Run a shard again on this machine, outside the run's record; `watch` is given its logs."""
        from hpcwdl.debug.trial import debug_shard

        self._require_own()
        return debug_shard(self.folder, key, shell, dir, notify or ignore, watch)

    def figures(self) -> "Figures":
        """What each call asked for and used, and what to ask for next time."""
        from hpcwdl.report.formats import run_figures

        return run_figures(self.folder, self.look().state)

    def report(self, file: PathLike, form: str | None = None) -> str:
        """Write html, json, tsv or toml, as `form` or else the file's name says. Returns the file's path."""
        from hpcwdl.report.formats import write_report

        return write_report(self.folder, self.look().state, file, form)

    def trace(self) -> "list[TraceRow]":
        """A row for each attempt, and for each result that was reused."""
        from hpcwdl.report.formats import run_trace

        return run_trace(self.folder, self.look().state)[0]

    def provenance(self) -> "Provenance":
        """The version, the command line, the documents' checksums, the inputs and the images' digests."""
        from hpcwdl.report.formats import run_trace

        return run_trace(self.folder, RunReader(self.folder).state)[1]

    def collect(
        self,
        to: PathLike,
        *,
        link: bool = False,
        partial: bool = False,
        by_label: bool = False,
        overwrite: bool = False,
    ) -> "Collected":
        """Copy or hard-link the output files to a folder, by output or by label."""
        from hpcwdl.results.by_label import deliver_by_label
        from hpcwdl.results.collect import collect_outputs

        if overwrite and not by_label:
            raise BadInput("--overwrite goes with --by-label")
        final = self.outputs() if not partial or os.path.exists(self.folder.outputs) else None
        if final is not None and not by_label:
            return collect_outputs(self.folder, final, to, link=link)
        so_far = self._so_far(final)
        if by_label:
            return deliver_by_label(self.folder, so_far, to, link=link, overwrite=overwrite)
        collected = collect_outputs(self.folder, so_far.outputs, to, link=link)
        return msgspec.structs.replace(collected, unfinished=so_far.unfinished)

    def clean(self, *, dry_run: bool = False) -> "Cleaned":
        """Remove the intermediate files of a run that has ended."""
        from hpcwdl.results.clean import clean_run

        self._require_own()
        return clean_run(self.folder, self.look().state.outcome, dry_run=dry_run)

    def cancel(self, notify: Notify | None = None) -> Status:
        """Stop every job of the run, and return once they are gone."""
        self._require_own()
        return control.cancel(Context(self.folder, notify or ignore))

    def resubmit(
        self,
        *,
        memory: str | None = None,
        time: str | None = None,
        only: str | Sequence[str] | None = None,
        site: PathLike | None = None,
        partition: str | None = None,
        account: str | None = None,
        qos: str | None = None,
        reservation: str | None = None,
        keep_finished: bool = False,
        wait: bool = False,
        watch: Watch | None = None,
        notify: Notify | None = None,
    ) -> int:
        """Run again what failed, was cancelled or is out of date, then the rest. Returns how many shards."""
        from hpcwdl.api.provenance import record_resubmission
        from hpcwdl.report.keys import choose_failed

        self._require_own()
        notify, chosen = notify or ignore, None if only is None else partial(choose_failed, only)
        change = control.Change(read_memory(memory), read_time(time), chosen, keep_finished)
        context = Context(self.folder, notify)
        choices = {"partition": partition, "account": account, "qos": qos}
        given = {name: value for name, value in choices.items() if value}
        given |= {} if reservation is None else {"reservation": reservation}  # "" leaves one that has ended
        context.site = self._current_site(site, given)
        check_resubmission(context, self.site())
        begin_publishing(self.folder, self.info)
        if notice := notice_of_edits(self.folder, self.info):
            notify(notice)
        with self.interruptible(notify), fetching_here(context, (), watch):
            accept = partial(record_resubmission, self.folder, self.info)
            return control.resubmit(context, change, accept, wait=wait, watch=watch)

    def _require_own(self) -> None:
        if not self._is_own:
            raise BadInput(
                f"run {self.id} is another user's; you can look at it, or submit anew with --reuse"
            )

    def _current_site(self, file: PathLike | None, choices: dict[str, str]) -> Site:
        """The site files as they are now, since editing one is a common fix before `resubmit`."""
        before, file = self.site(), file or self.info.site_file
        if file == self.info.site_file and file and not os.path.exists(file) and not choices:
            return before
        site = load_site(Path(file) if file else None, msgspec.structs.replace(before.overrides, **choices))
        for name in set(CHOICES) - choices.keys():
            # From the SBATCH_* variables of the shell that submitted it.
            setattr(site.defaults, name, getattr(site.defaults, name) or getattr(before.defaults, name))
        return site

    @contextmanager
    def interruptible(self, notify: Notify) -> Iterator[None]:
        """Handle Ctrl-C in the block: it leaves a Slurm run going, and cancels a local one."""
        try:
            yield
        except KeyboardInterrupt:
            context = Context(self.folder, notify)
            has_fetched = not context.on_slurm and os.path.exists(TransferFolder(self.folder).path)
            if not (has_fetched or RunReader(self.folder).state.jobs) or context.read_only_reason:
                raise
            if context.on_slurm:
                wake_helper(context)
                notify(f"the run goes on; follow it with `hpcwdl wait {self.id}`")
            else:
                self.cancel(notify)
                notify(f"the local run was cancelled; continue it with `hpcwdl resubmit {self.id}`")
            raise


def open_run(folder_or_id: PathLike | None = None) -> Run:
    """The run with this folder or id; by default, the user's newest."""
    return Run(registry.newest() if folder_or_id is None else registry.find_run(os.fspath(folder_or_id)))


def list_runs(
    *, state: State | Sequence[State] = (), name: str = "", since: float = 0, limit: int | None = None
) -> list[Status]:
    """The user's runs, newest first, as their folders have them: the scheduler is not asked.

    `name` is a part of the id or of the workflow's name, and may have wildcards. `since` is in epoch seconds.
    """
    states, candidates, found = [state] if isinstance(state, str) else state, [], list[Status]()
    for run_id, folder in registry.registered().items():
        with log.tolerating(f"list the run {run_id}", HpcwdlError, OSError):
            info = read_info(folder)
            named = any(fnmatchcase(each.casefold(), f"*{name.casefold()}*") for each in (info.id, info.name))
            if info.id == run_id and info.created >= since and named:
                candidates.append((folder, info))
    for folder, info in sorted(candidates, key=lambda run: -run[1].created):
        if len(found) == limit:
            break
        with log.tolerating(f"list the run {info.id}", HpcwdlError, OSError):
            status = summarise(folder, info, RunReader(folder).state)
            if not states or status.state in states:
                found.append(status)
    return found


def cancel_deleted(folder_or_id: str) -> str | None:
    """Cancel the jobs of a run whose folder was deleted.

    Returns what was done, or None if the folder exists or Slurm knows no job of the run.
    """
    run = registry.registered().get(folder_or_id) or RunFolder(
        os.path.realpath(os.path.expanduser(folder_or_id))
    )
    if os.path.exists(run.info) or not has_slurm(os.environ):
        return None
    count = cancel_jobs(connect_slurm(load_site()), run)
    return f"the folder {run.path} is gone, and its jobs are now cancelled" if count else None
