"""Where a run's attempts left their files."""

import os
from collections.abc import Iterator

from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.history import History
from hpcwdl.store.journal import Finished


def ended_attempts(run: RunFolder) -> Iterator[tuple[ShardFolder, Finished | None]]:
    """Reused ones too. One that was killed has reported nothing."""
    history = History(run)
    yield from ((run.shard(event.folder), event.finished) for event in history.reused)
    for past in history.attempts():
        if past.visit and (past.verdict or past.visit.ended):
            yield run.shard(past.ticket.folder), past.visit.finished


def output_paths(folder: ShardFolder, finished: Finished | None) -> list[str]:
    return [os.path.join(folder.path, path) for path in finished.output_paths] if finished else []
