"""The images of one run's shards. The image store is imported only once a shard names one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpcwdl.errors import ShardError
from hpcwdl.model import Image, Shard
from hpcwdl.site.placement import override
from hpcwdl.site.settings import Containers, Site

if TYPE_CHECKING:
    from hpcwdl.containers.images import ImageStore


class RunImages:
    """Gives none unless the run `uses` containers. A `rehearsal` pulls nothing."""

    def __init__(
        self,
        site: Site,
        env: Mapping[str, str],
        notify: Callable[[str], None],
        *,
        uses: bool,
        rehearsal: bool,
    ) -> None:
        self._site, self._env, self._notify, self._uses, self._rehearsal = site, env, notify, uses, rehearsal

    def obtain(self, shard: Shard) -> tuple[Image, ...]:
        """For a shard that has the site's overrides. Raises ShardError."""
        if not (shard.images and self._uses):
            return ()
        if self._rehearsal:
            # One that would have to be pulled is no earlier run's.
            return self.at_hand(shard) or tuple(Image(names[0], "") for names in shard.images)
        return tuple(map(self._store.obtain, shard.images))

    def at_hand(self, shard: Shard) -> tuple[Image, ...]:
        """None if one would have to be pulled."""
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

    def _open(self, settings: Containers) -> "ImageStore":
        from hpcwdl.containers.images import ImageStore

        return ImageStore(settings, self._env, self._notify)
