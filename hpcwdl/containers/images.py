"""Local copies of images, pulled once into a cache that runs and users share."""

import os
import re
import shutil
import stat
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from hpcwdl.containers.references import Reference, parse_reference
from hpcwdl.containers.runtime import error_summary, find_runtime, missing_runtime, runtime_environment
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Image, digest_in_name
from hpcwdl.site.lookup import cache_folder
from hpcwdl.site.settings import ContainersTable
from hpcwdl.store.once import make_once, name_digest
from hpcwdl.transfer.urls import redact

FAILURE_REMEMBERED_SECONDS = 60  # so that not every shard of a scatter tries the pull again


class _Unavailable(Exception):
    """An image cannot be had. The message says why."""


class _NotPulled(Exception):
    """The image would have to be pulled."""


class ImageStore:
    """Finds the local copy of an image, and pulls it into the cache if there is none."""

    def __init__(
        self,
        settings: ContainersTable,
        env: Mapping[str, str],
        notify: Callable[[str], None],
        *,
        refresh: bool = False,
    ) -> None:
        """With `refresh`, an image that is named by a tag is pulled although the cache has it."""
        self._refresh = refresh
        self._pulls: set[subprocess.Popen[bytes]] = set()
        self._is_stopped = False
        self._layer_cache_lock = threading.Lock()
        self._settings = settings
        self._env = env
        self._notify = notify
        self._cache = cache_folder(settings.cache, "images", env)
        self._copies: dict[str, str] = {}  # [containers.images], by each image's key
        for name, copy in settings.images.items():
            with suppress(ValueError):
                name = parse_reference(name).key
            self._copies[name] = copy
        self._known: dict[tuple[str, ...], tuple[Image | str, float]] = {}  # an image or why not, and when

    def obtain(self, names: tuple[str, ...]) -> Image:
        """The first of these images that can be had, pulled if need be. Raises ShardError."""
        return self._resolve(names, pull=True)

    def find(self, names: tuple[str, ...]) -> Image | None:
        """As `obtain`, but None where that would pull."""
        with suppress(_NotPulled):
            return self._resolve(names, pull=False)
        return None

    def stop(self) -> None:
        """Stop the pulls that other threads are running, and begin no more."""
        self._is_stopped = True
        for pull in list(self._pulls):
            pull.terminate()

    def _resolve(self, names: tuple[str, ...], *, pull: bool) -> Image:
        outcome, when = self._known.get(names, ("", float("-inf")))
        if isinstance(outcome, str) and time.monotonic() - when > FAILURE_REMEMBERED_SECONDS:
            outcome = self._first_of(names, pull)
            self._known[names] = outcome, time.monotonic()
        if isinstance(outcome, str):
            raise ShardError(ErrorType.CONTAINER, outcome)
        return outcome

    def _first_of(self, names: tuple[str, ...], pull: bool) -> Image | str:
        """The first image that can be had, or else why none can."""
        causes = []
        for name in names:
            try:
                reference = parse_reference(name)
                copy = self._copies.get(reference.key)
                return Image(
                    reference.shown, self._path_of(parse_reference(copy) if copy else reference, pull)
                )
            except (ValueError, _Unavailable) as cause:
                causes.append(f"image {redact(name)}: {cause}")
        return "; ".join(causes) or "the list of images is empty"

    def _path_of(self, reference: Reference, pull: bool) -> str:
        if reference.is_local:
            if not os.access(reference.source, os.R_OK):
                raise _Unavailable(f"{reference.source} does not exist or cannot be read")
            return reference.source
        name, refresh = cache_name(reference), self._refresh and not digest_in_name(reference.key)
        for cache in self._settings.read_only_caches + ([] if refresh else [self._cache]):
            if os.access(f"{cache}/{name}", os.R_OK):
                if refresh:
                    raise _Unavailable(f"runs take it from the read-only cache {cache}, so replace it there")
                return os.path.abspath(f"{cache}/{name}")
        if self._settings.offline:
            raise _Unavailable(
                f"it is not in {self._cache} and this site is offline; run `hpcwdl pull` on the document "
                "where there is a network, or name a local copy under [containers.images]"
            )
        if not pull:
            raise _NotPulled
        return self._pull_once(reference, f"{self._cache}/{name}", refresh)

    def _pull_once(self, reference: Reference, path: str, refresh: bool) -> str:
        try:
            os.makedirs(self._cache, exist_ok=True)
            if refresh and os.path.exists(path):
                with TemporaryDirectory(prefix=".draft-", dir=self._cache) as drafts:
                    self._pull(reference, f"{drafts}/draft")
                    os.replace(f"{drafts}/draft", path)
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
            advice = (
                "" if "SLURM_JOB_ID" in self._env else ". If only the nodes have it, use `srun hpcwdl pull`"
            )
            raise _Unavailable(missing_runtime(self._settings.runtime) + advice)
        self._notify(f"Pulling {reference.shown}")
        # Unless the user has named a place for layers, they stay only until a pull has succeeded: the
        # runtime's default would fill the user's home. One cache of layers is not safe for two pulls at once.
        users_cache = self._env.get("APPTAINER_CACHEDIR") or self._env.get("SINGULARITY_CACHEDIR")
        layers = users_cache or f"{self._cache}/.layers-{os.getuid()}-{name_digest(reference.key)}"
        unpack_in = self._env.get("APPTAINER_TMPDIR") or self._env.get("SINGULARITY_TMPDIR")
        env = runtime_environment(runtime, self._env, unpack_in or self._env.get("TMPDIR") or "/tmp")
        env |= {"APPTAINER_CACHEDIR": layers, "SINGULARITY_CACHEDIR": layers}
        argv = [runtime, "--silent", "pull", *self._settings.pull_options, draft, reference.source]
        with self._layer_cache_lock if users_cache else nullcontext():
            code, output = self._run_unless_stopped(argv, env)
        if not (users_cache or (code and any(Path(layers).glob("cache/blob/blobs/*/*")))):
            shutil.rmtree(layers, ignore_errors=True)
        if code:
            cause = error_summary(output).replace(reference.source, reference.shown)
            raise _Unavailable(
                f"the pull failed on {os.uname().nodename} ({cause or f'exit code {code}'}); "
                "check the name, or if this host has no network, run `hpcwdl pull` on one that has"
            )
        # Whoever may read the cache may read the image, whatever the puller's umask.
        os.chmod(draft, 0o600 | stat.S_IMODE(os.stat(self._cache).st_mode) & 0o044)

    def _run_unless_stopped(self, argv: list[str], env: Mapping[str, str]) -> tuple[int, str]:
        """The exit code and the output of a pull."""
        if self._is_stopped:
            raise _Unavailable("the pull was stopped")
        with subprocess.Popen(
            argv, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as pull:
            self._pulls.add(pull)
            if self._is_stopped:  # `stop` came while it was starting
                pull.terminate()
            output = pull.communicate()[0].decode(errors="replace")
        self._pulls.discard(pull)
        return pull.returncode, output


def cache_name(reference: Reference) -> str:
    """A readable label, then a digest of the whole reference, since labels can collide."""
    label = re.sub(r"[^A-Za-z0-9._-]+", "_", redact(reference.key).rpartition("/")[2])[:80].lstrip(".-")
    return f"{label}-{name_digest(reference.key)}.sif"
