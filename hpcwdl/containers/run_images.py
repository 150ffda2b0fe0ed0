"""The images of one run's shards. The image store is imported only once a shard names one."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpcwdl.errors import ShardError
from hpcwdl.model import Image, Shard
from hpcwdl.site.lookup import override
from hpcwdl.site.settings import ContainersTable, Site

if TYPE_CHECKING:
    from hpcwdl.containers.images import ImageStore


class RunImages:
    """Finds the local copies of a run's images, and never pulls one."""

    def __init__(self, site: Site, env: Mapping[str, str], *, uses: bool) -> None:
        self._site, self._env, self._uses = site, env, uses

    def find(self, names: tuple[str, ...]) -> Image | None:
        """None if it has to be pulled. Raises ShardError if no pull would help."""
        return self._store.find(names)

    def at_hand(self, shard: Shard) -> tuple[Image, ...]:
        """A shard's images. Empty if one would have to be pulled, or the run uses no containers."""
        shard = override(self._site, shard)
        if shard.images and self._uses:
            with suppress(ShardError):
                return tuple(map(self._offline_store.obtain, shard.images))
        return ()

    @cached_property
    def _store(self) -> "ImageStore":
        return self._open(self._site.containers)

    @cached_property
    def _offline_store(self) -> "ImageStore":
        return self._open(replace(self._site.containers, offline=True))

    def _open(self, settings: ContainersTable) -> "ImageStore":
        from hpcwdl.containers.images import ImageStore

        return ImageStore(settings, self._env, lambda _: None)
