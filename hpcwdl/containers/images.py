"""Local copies of images, pulled once into a cache that runs and users share."""

import os
import re
import stat
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from hpcwdl.containers.references import Reference, parse_reference
from hpcwdl.containers.runtime import complaint, find_runtime, missing_runtime, runtime_environment
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Image
from hpcwdl.site.settings import Containers
from hpcwdl.transfer.once import digest, make_once
from hpcwdl.transfer.urls import redact

FAILURE_REMEMBERED_SECONDS = 60  # lest each shard of a scatter pull again


class _Unavailable(Exception):
    """Why one name gives no image."""


class ImageStore:
    """Finds the local copy of an image, and pulls it into the cache if there is none."""

    def __init__(self, settings: Containers, env: Mapping[str, str], notify: Callable[[str], None]) -> None:
        self._settings = settings
        self._env = env
        self._notify = notify
        user_cache = env.get("XDG_CACHE_HOME") or f"{env.get('HOME') or os.path.expanduser('~')}/.cache"
        self._cache = os.path.abspath(settings.cache or f"{user_cache}/hpcwdl/images")
        self._copies: dict[str, str] = {}
        for name, copy in settings.images.items():
            with suppress(ValueError):
                name = parse_reference(name).key
            self._copies[name] = copy
        self._known: dict[tuple[str, ...], tuple[Image | str, float]] = {}  # an image or why not, and when

    def obtain(self, names: tuple[str, ...]) -> Image:
        """The first of these images that can be had."""
        outcome, when = self._known.get(names, ("", float("-inf")))
        if isinstance(outcome, str) and time.monotonic() - when > FAILURE_REMEMBERED_SECONDS:
            outcome = self._first_of(names)
            self._known[names] = outcome, time.monotonic()
        if isinstance(outcome, str):
            raise ShardError(ErrorType.CONTAINER, outcome)
        return outcome

    def _first_of(self, names: tuple[str, ...]) -> Image | str:
        causes = []
        for name in names:
            try:
                reference = parse_reference(name)
                copy = self._copies.get(reference.key)
                return Image(reference.shown, self._path_of(parse_reference(copy) if copy else reference))
            except (ValueError, _Unavailable) as cause:
                causes.append(f"image {redact(name)}: {cause}")
        return "; ".join(causes) or "the list of images is empty"

    def _path_of(self, reference: Reference) -> str:
        if reference.is_local:
            if not os.access(reference.source, os.R_OK):
                raise _Unavailable(f"{reference.source} does not exist or cannot be read")
            return reference.source
        name = cache_name(reference)
        for cache in (*self._settings.read_only_caches, self._cache):
            if os.access(f"{cache}/{name}", os.R_OK):
                return os.path.abspath(f"{cache}/{name}")
        if self._settings.offline:
            raise _Unavailable(
                f"it is not in {self._cache} and this site is offline; run `hpcwdl pull` on the document "
                "where there is a network, or name a local copy under [containers.images]"
            )
        return self._pull_once(reference, f"{self._cache}/{name}")

    def _pull_once(self, reference: Reference, path: str) -> str:
        try:
            os.makedirs(self._cache, exist_ok=True)
            make_once(
                path,
                lambda draft: self._pull(reference, draft),
                lambda: self._notify(f"Waiting for another run to pull {reference.shown}"),
            )
            os.close(os.open(path, os.O_RDONLY))
        except OSError as error:
            raise _Unavailable(
                f"cannot use the image cache {self._cache} ({error.strerror}); "
                "set containers.cache to a folder that you can write and the nodes can read"
            ) from None
        return path

    def _pull(self, reference: Reference, draft: str) -> None:
        runtime = find_runtime(self._settings.runtime, self._env)
        if runtime is None:
            raise _Unavailable(missing_runtime(self._settings.runtime))
        self._notify(f"Pulling {reference.shown}")
        # Layers are kept beside the draft and go with it: the runtime's own cache would fill the user's
        # home, and is not safe for two pulls at once.
        layers = os.path.dirname(draft)
        unpack_in = self._env.get("APPTAINER_TMPDIR") or self._env.get("SINGULARITY_TMPDIR")
        env = runtime_environment(runtime, self._env, unpack_in or self._env.get("TMPDIR") or "/tmp")
        env |= {"APPTAINER_CACHEDIR": layers, "SINGULARITY_CACHEDIR": layers}
        pull = subprocess.run(
            [runtime, "--silent", "pull", *self._settings.pull_options, draft, reference.source],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if pull.returncode:
            words = complaint(pull.stdout.decode(errors="replace")).replace(reference.source, reference.shown)
            raise _Unavailable(
                f"the pull failed on {os.uname().nodename} ({words or f'exit code {pull.returncode}'}); "
                "check the name, or if this host has no network, run `hpcwdl pull` on one that has"
            )
        # Whoever may read the cache may read the image, whatever the puller's umask.
        os.chmod(draft, 0o600 | stat.S_IMODE(os.stat(self._cache).st_mode) & 0o044)


def cache_name(reference: Reference) -> str:
    """A readable label, then a digest of the whole reference, since labels can collide."""
    label = re.sub(r"[^A-Za-z0-9._-]+", "_", redact(reference.key).rpartition("/")[2])[:80].lstrip(".-")
    return f"{label}-{digest(reference.key)}.sif"
