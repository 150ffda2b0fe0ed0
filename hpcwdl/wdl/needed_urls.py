"""Refusing a run for a URL that this installation cannot fetch, but only if the run is sure to need it.

Public pipelines have many gs:// defaults and inputs for calls that a given run never makes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from hpcwdl.errors import BadInput
from hpcwdl.frontend import Notify, Prepared
from hpcwdl.store.seen import SeenFiles
from hpcwdl.store.values import load_value
from hpcwdl.transfer.buckets import unsupported_schemes, why_unsupported
from hpcwdl.transfer.urls import redact
from hpcwdl.wdl.plan import WorkflowPlan
from hpcwdl.wdl.stored import ProgramCopy

_SHARDS_TRIED = 1000
_URLS_NAMED = 10


def without_unsupported(
    prepared: Prepared, copy: ProgramCopy, texts: list[str], needed_later: Iterable[str], notify: Notify
) -> Prepared:
    """`needed_later` has the URLs of later calls that are sure to run. Raises BadInput."""
    files = [each for each in prepared.transfers if each.kind != "image"]
    unsupported = {each: why for each in files if (why := why_unsupported(each.names[0]))}
    if unsupported or any(f"{scheme}://" in text for scheme in unsupported_schemes() for text in texts):
        _refuse([url for url in dict.fromkeys([*_needed_first(copy), *needed_later]) if why_unsupported(url)])
    if unsupported:
        more = f" or {len(unsupported) - 1:,} more" * (len(unsupported) > 1)
        notify(f"a call will fail if it turns out to need this URL{more}: {next(iter(unsupported.values()))}")
    return replace(
        prepared,
        transfers=[each for each in prepared.transfers if each not in unsupported],
        input_urls=[(name, url) for name, url in prepared.input_urls if not why_unsupported(url)],
    )


def _needed_first(copy: ProgramCopy) -> Iterator[str]:
    """By the shards that are ready at once, and by the workflow's own expressions."""
    seen = SeenFiles(copy.run)
    for shard in WorkflowPlan(copy, None, seen).take(_SHARDS_TRIED):
        yield from (url for group in shard.downloads for url, _ in load_value(copy.run, group))
    yield from sorted(url for url, _ in seen.awaited)


def _refuse(urls: list[str]) -> None:
    if urls:
        others = ", ".join(map(redact, urls[1:_URLS_NAMED]))
        others += f" and {len(urls) - _URLS_NAMED:,} more" * (len(urls) > _URLS_NAMED)
        raise BadInput(f"{why_unsupported(urls[0])}" + f"\nThe same goes for {others}" * bool(others))
