"""What the reports of a run must hide of each shard."""

import shlex
from contextlib import suppress
from functools import lru_cache

import msgspec

from hpcwdl.errors import HpcwdlError
from hpcwdl.masking import MASK, mask, mask_values, secrets_among, secrets_by_name, secrets_in
from hpcwdl.model import Json, Shard
from hpcwdl.privacy import submitted_secrets
from hpcwdl.store.files import read_tail
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.info import RunInfo, read_environment
from hpcwdl.tes.description import TesDescriber
from hpcwdl.tes.secrets import ShardSecrets, is_safe_to_show

_COMMAND_BYTES = 64 << 10
_UNREADABLE = (OSError, HpcwdlError, ValueError, KeyError, msgspec.MsgspecError)


class RunSecrets:
    """The secrets of a run's environment and documents, and of each shard's inputs and variables."""

    def __init__(self, run: RunFolder) -> None:
        self._tes, self._is_shared = ShardSecrets(run), run.is_shared
        self._describer = TesDescriber(run)
        self.common: list[str] = []
        with suppress(*_UNREADABLE):
            self.common = secrets_in(read_environment(run)) + submitted_secrets(run)

    def of(self, shard: Shard) -> list[str]:
        """The texts to mask in what this shard has printed."""
        own = secrets_among(shard.details.get("env", {}).items())
        if shard.kind == "tes":
            # A task that cannot be read here never ran, so it printed nothing.
            with suppress(*_UNREADABLE):
                own += self._tes.secrets(shard)
        else:
            own += secrets_by_name(shard.inputs)
        return self.common + own

    def command(self, shard: Shard, folder: str) -> str:
        """An attempt's command, or "" if that cannot be read. Possibly secret variables are masked."""
        with suppress(*_UNREADABLE):
            if shard.kind == "wdl":
                with open(ShardFolder(folder).command, "rb") as stream:
                    return stream.read(_COMMAND_BYTES).decode(errors="replace")
            if shard.kind == "tes":
                executors = self._describer.task(shard).executors
                variables = (item for executor in executors for item in executor.env.items())
                unsafe = [value for name, value in variables if not is_safe_to_show(name, value)]
                return "\n".join(shlex.join(mask(executor.command, unsafe)) for executor in executors)
        return ""

    def shown_inputs(self, shard: Shard) -> dict[str, Json]:
        if self._is_shared:  # they were masked when they were shared
            return shard.inputs
        if shard.kind != "tes":
            return dict(mask_values(shard.inputs, self.common))
        try:
            return self._tes.shown_inputs(shard)
        except _UNREADABLE:
            return dict.fromkeys(shard.inputs, MASK)


def run_secrets(run: RunFolder, info: RunInfo) -> RunSecrets:
    return _cached_secrets(run.path, info.token)


@lru_cache(maxsize=4)
def _cached_secrets(path: str, token: str) -> RunSecrets:
    """`token` is in the cache's key, to tell a run from an earlier one in the same folder."""
    return RunSecrets(RunFolder(path, read_only=True))


def masked_tail(path: str, size: int, secrets: list[str]) -> str:
    """The end of a log. Masking comes before the cut, which could leave half a secret."""
    margin = max((len(secret.encode(errors="replace")) for secret in secrets), default=0)
    text = read_tail(path, size + margin)
    if len(text) <= size or not secrets:
        return str(mask(text, secrets))
    start = len(text) - size
    for secret in secrets:
        if 0 <= (found := text.find(secret, max(0, start - len(secret) + 1))) < start:
            start = found
    return str(mask(text[start:], secrets))
