"""What decides whether a shard that publishes has to run again."""

import msgspec

from hpcwdl.description import Description
from hpcwdl.model import Json, Shard
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import digest


class PublishDescriber:
    """Describes the shards of `submit --publish`.

    Their files count as no inputs: they run no command, which might change one or follow the paths in it.
    """

    def __init__(self, run: RunFolder) -> None:
        pass

    def describe(self, shard: Shard) -> Description:
        settings = {"what it publishes": digest(msgspec.json.encode((shard.inputs, shard.details)))}
        return Description(settings, {}, never_reused="it only publishes, which every run does for itself")

    def delivered(self, outputs: dict[str, Json]) -> list[str]:
        return []
