"""Whose a run is, for those who would run what its records name: templates, programs, pickles."""

import os

from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import RunInfo

_NOBODY = 65534  # what NFS shows for an owner whom it cannot map


def is_own(run: RunFolder, info: RunInfo) -> bool:
    """run.json can claim any user, so its owner must agree."""
    return info.user == os.getuid() and os.stat(run.info).st_uid in (info.user, _NOBODY)
