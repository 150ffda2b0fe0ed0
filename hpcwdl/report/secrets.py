"""What the reports of a run must hide of each shard."""

from contextlib import suppress
from functools import lru_cache

import msgspec

from hpcwdl.errors import HpcwdlError
from hpcwdl.masking import MASK, mask, secrets_among
from hpcwdl.model import Json, Shard
from hpcwdl.report.safe_text import secrets_in
from hpcwdl.store.files import read_tail
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import RunInfo, read_environment
from hpcwdl.tes.secrets import ShardSecrets

_UNREADABLE = (OSError, HpcwdlError, ValueError, KeyError, msgspec.MsgspecError)


class RunSecrets:
    """The secrets of the environment that a run was submitted in, and of each shard's variables."""

    def __init__(self, run: RunFolder) -> None:
        self._tes = ShardSecrets(run)
        self._common: list[str] = []
        with suppress(*_UNREADABLE):
            self._common = secrets_in(read_environment(run))

    def of(self, shard: Shard) -> list[str]:
        own = secrets_among(shard.details.get("env", {}).items())
        if shard.kind == "tes":
            # A task that cannot be read here never ran, so it printed nothing.
            with suppress(*_UNREADABLE):
                own += self._tes.secrets(shard)
        return self._common + own

    def shown_inputs(self, shard: Shard) -> dict[str, Json]:
        if shard.kind != "tes":
            return shard.inputs
        try:
            return self._tes.shown_inputs(shard)
        except _UNREADABLE:
            return dict.fromkeys(shard.inputs, MASK)


def run_secrets(run: RunFolder, info: RunInfo) -> RunSecrets:
    return _remembered(run.path, info.token)


@lru_cache(maxsize=4)
def _remembered(path: str, token: str) -> RunSecrets:
    """The token tells a run from an earlier one in the same folder."""
    return RunSecrets(RunFolder(path))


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
