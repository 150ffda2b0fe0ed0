"""Naming the [tasks.NAME] tables of the site's settings that a run has no use for."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from msgspec.structs import replace

from hpcwdl.errors import did_you_mean
from hpcwdl.model import Shard
from hpcwdl.site.loading import load_site
from hpcwdl.site.lookup import override
from hpcwdl.site.settings import Site

_NAMES_SHOWN = 12


def unmatched_tables(site: Site, calls: Sequence[tuple[str, str]]) -> Iterator[str]:
    """A message for each. `calls` has the name of each call's task, and the call's whole name."""
    shards = [Shard(call, call, task, "wdl", "") for task, call in calls]
    unmatched = []
    for pattern, table in site.tasks.items():
        alone = replace(site, tasks={pattern: table})
        if all(override(alone, shard) is shard for shard in shards):
            unmatched.append(pattern)
    tasks = list(dict.fromkeys(task for task, _ in calls))
    names = [*tasks, *(name for _, call in calls for name in (call.rpartition(".")[2], call))]
    standing = load_site().tasks if unmatched else {}
    for pattern in unmatched:
        # The standing files serve other pipelines too, so only a likely misspelling there is news.
        if pattern not in standing or get_close_matches(pattern, names, cutoff=0.8):
            shown = ", ".join(tasks[:_NAMES_SHOWN]) + ", ..." * (len(tasks) > _NAMES_SHOWN)
            advice = did_you_mean(pattern, names) or f"; the tasks are {shown or 'none'}"
            name = pattern if pattern.isidentifier() else f'"{pattern}"'
            yield f"[tasks.{name}] matches no task or call of this run, so it has no effect{advice}"
