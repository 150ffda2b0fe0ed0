"""A list of transfers has no result that another run could take over."""

from hpcwdl.description import Description
from hpcwdl.model import Json, Shard
from hpcwdl.store.folder import RunFolder


class FetchDescriber:
    """Describes the shards that fetch for a run."""

    def __init__(self, run: RunFolder) -> None:
        pass

    def describe(self, shard: Shard) -> Description:
        return Description({}, {}, never_reused="it only fetches files, which every run does for itself")

    def delivered(self, outputs: dict[str, Json]) -> list[str]:
        return []
