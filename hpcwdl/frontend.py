"""What a kind of document provides to the rest of hpcwdl.

Each of the packages wdl, tes and tibanna has a module `frontend` that is a `FrontEnd`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from hpcwdl.model import CustomError, Json, Shard
from hpcwdl.site.settings import Site
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.seen import SeenFiles
from hpcwdl.transfer.lists import Transfer

Notify = Callable[[str], None]


@dataclass(frozen=True)
class Submission:
    """What the user handed to `submit`."""

    files: list[Path]  # only Tibanna takes several
    assignments: dict[str, str] = field(default_factory=dict)  # NAME=VALUE, as typed
    inputs: Path | dict[str, Json] | None = None
    task: str | None = None
    rows: Path | list[Mapping[str, Json]] | None = None  # a table, or from Python its rows
    once: tuple[str, ...] = ()  # the calls to run a single time for all rows
    repeat: int | None = None
    partials: Path | None = None
    label: str | None = None  # the column or member that labels rows or scatter items
    containers: bool = True
    imports: tuple[Path, ...] = ()  # further folders and zips that WDL documents are imported from
    default_attributes: dict[str, Json] = field(default_factory=dict)  # for WDL tasks, from --options
    parsed: dict[Path, Json] = field(default_factory=dict)  # JSON and YAML files that were read already


@dataclass(frozen=True)
class Prepared:
    """What a front end has learnt of a submission by validating it."""

    name: str  # of the workflow, task or batch
    uses_images: bool  # some task that may run names an image
    chained: bool  # a shard's result may make other shards ready
    totals: dict[str, int] = field(default_factory=dict)  # shards per call, where known beforehand
    calls: list[tuple[str, str]] = field(default_factory=list)  # each one's `Shard.name` and `Shard.call`
    # An example shard for each later call that is sure to run and whose request needs no result.
    foreseen: list[Shard] = field(default_factory=list)
    imported: list[str] = field(default_factory=list)  # the local files that were read with the documents
    transfers: list[Transfer] = field(default_factory=list)  # the URLs and images that are known already
    input_urls: list[tuple[str, str]] = field(default_factory=list)  # by input, of those for the whole run


class Plan(Protocol):
    """Turns a run's documents into shards, as the results that they need arrive.

    Given the same results, in any order, a new plan gives the same shards, each once: that is how another
    process continues a run. A plan is never told of failures; what depends on one just never becomes ready.
    """

    def take(self, limit: int) -> list[Shard]:
        """Up to `limit` shards that have become ready; fewer means that no more are ready now.

        The work done is in proportion to the shards returned, however large the run.
        """

    def succeeded(self, key: str, outputs: dict[str, Json], execution: str = "") -> None:
        """Accept what the runner returned for a shard that `take` gave, and the name of that execution."""

    def faults(self) -> list[str]:
        """Failures outside any task so far, each with its file and line."""

    def blocked(self) -> str | None:
        """What outside the run the plan is waiting for, in plain words. `take` looks again."""

    def outputs(self) -> dict[str, Json] | None:
        """The content of outputs.json. Asked once nothing is ready or running; None after a fault."""

    def finished_outputs(self) -> Iterator[tuple[str, str, Json]]:
        """A label, a name as in outputs.json and a value, for each output that the results so far tell.

        An output that is gathered from labelled rows or items comes once for each label that has its part.
        Any other has the label "", and if it is gathered, it has nulls for the items that are missing.
        Like the three methods below, it sees a result once `take` has been called until it gives no more.
        """

    def partial_outputs(self) -> dict[str, Json]:
        """The content of outputs.json, with nulls for what is missing."""

    def labels(self) -> dict[str, bool]:
        """The labels known so far, in order, each with whether all its work so far known has succeeded."""

    def newly_finished(self) -> list[tuple[str, tuple[int, ...], dict[str, Json]]]:
        """The labelled rows and items that have finished since the last call, each with its outputs.

        Between the two is an index that tells it from all others, and is the same in every plan of the run.
        The work done is in proportion to the news. `save` remembers what has been told. A label comes once
        for each outermost scatter that has it, with the outputs that are gathered from that one.
        """

    def output_paths(self) -> Iterable[str]:
        """The files and folders in `outputs` that the run has made or delivered."""

    def custom_errors(self, shard: Shard) -> Iterable[CustomError]:
        """The document's own names for this shard's failures."""

    def stopped(self, read_error: Callable[[], Json]) -> None:
        """Called when the run is about to stand failed or cancelled, with a way to get its error JSON."""

    def save(self) -> bytes:
        """The plan's state, for `open_plan` of the same release. It is a cache and may be lost."""


class FrontEnd(Protocol):
    """The functions that check, prepare and plan one kind of document."""

    def check(self, submission: Submission, site: Site, notify: Notify) -> str:
        """Validate a document without inputs and sum it up in a line. Raises BadInput."""

    def template(self, submission: Submission, optional: bool = False) -> Json:
        """A skeleton of its required inputs, and with `optional` of the others too."""

    def transfers(self, submission: Submission, site: Site) -> list[Transfer]:
        """The images and URLs that can be told without running. Inputs may be missing."""

    def prepare(self, submission: Submission, run: RunFolder, site: Site, notify: Notify) -> Prepared:
        """Validate everything and copy it into `run.documents`. Raises BadInput."""

    def open_plan(
        self, run: RunFolder, site: Site, saved: bytes | None, seen: SeenFiles | None = None
    ) -> Plan:
        """The plan of a prepared run: new, or as it was saved."""
