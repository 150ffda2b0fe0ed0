"""Forwards `Run`'s methods."""

from typing import Any

from hpcwdl.results import collect
from hpcwdl.results.collect import Collected as Collected


def collect_outputs(run: Any, to: Any, *, link: bool) -> Collected:
    return collect.collect_outputs(run.folder, run.outputs(), to, link=link)
