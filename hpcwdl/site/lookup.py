"""Looking up the settings that apply to one task or one partition."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from hpcwdl.model import NodeSettings, Request, Shard
from hpcwdl.site.settings import PartitionSettings, Site, TaskOverride

T = TypeVar("T")
UNLISTED = PartitionSettings()  # of a partition that has no table


def override(site: Site, shard: Shard) -> Shard:
    """The shard with the site's [tasks.NAME] tables applied. The same object if none applies."""
    if not (site.tasks and shard.is_task) or not (
        patterns := _matching(tuple(site.tasks), shard.name, shard.call)
    ):
        return shard
    request, max_retries, staging, container = shard.request, shard.max_retries, shard.staging, None
    for table in (site.tasks[pattern] for pattern in patterns):
        request = with_override(request, table)
        max_retries = first_set(table.max_retries, max_retries)
        staging, container = table.inputs or staging, table.container or container
    images = shard.images or (((container,),) if container else ())
    return replace(shard, request=request, max_retries=max_retries, staging=staging, images=images)


def with_override(request: Request, task: TaskOverride) -> Request:
    changes = msgspec.to_builtins(task)  # only the fields that are set
    return replace(request, **{name: changes[name] for name in changes.keys() & Request.__struct_fields__})


def node_settings(site: Site, partition: str) -> NodeSettings:
    own, node, containers = site.partitions.get(partition, UNLISTED), site.node, site.containers
    return NodeSettings(
        scratch=own.scratch or node.scratch,
        setup="\n".join(filter(None, (node.setup, own.setup))),
        modules=(*node.modules, *own.modules),
        runtime=own.container_runtime or containers.runtime,
        container_options=(*containers.options, *own.container_options),
        binds=(*containers.binds, *own.binds),
        pack_window=first_set(own.pack_window, node.pack_window),
        linger=first_set(own.linger, node.linger),
    )


def cluster_retries(site: Site, partition: str) -> int:
    """How often a shard may run again on this partition after a failure that was the cluster's."""
    return first_set(site.partitions.get(partition, UNLISTED).cluster_retries, site.retries.cluster)


def cache_folder(configured: str | None, name: str, env: Mapping[str, str]) -> str:
    """The site's folder for the "images" or "downloads", or else one in the user's cache."""
    user_cache = env.get("XDG_CACHE_HOME") or f"{env.get('HOME') or os.path.expanduser('~')}/.cache"
    return os.path.abspath(configured or f"{user_cache}/hpcwdl/{name}")


@lru_cache(maxsize=4096)
def _matching(patterns: tuple[str, ...], task: str, call: str) -> tuple[str, ...]:
    """The patterns that match, least specific first: globs, the task's name, the call's, its whole name."""
    names = (task, call.rpartition(".")[2], call)
    globs = [
        glob for glob in patterns if glob not in names and any(fnmatchcase(name, glob) for name in names)
    ]
    return (*globs, *(name for name in names if name in patterns))


def first_set(preferred: T | None, otherwise: T) -> T:
    return otherwise if preferred is None else preferred
