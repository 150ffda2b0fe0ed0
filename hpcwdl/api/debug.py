"""Forwards `Run`'s methods."""

from typing import Any

from hpcwdl.debug import trial
from hpcwdl.debug.trial import Trial as Trial


def debug_shard(run: Any, *arguments: Any) -> Trial:
    return trial.debug_shard(run.folder, *arguments)
