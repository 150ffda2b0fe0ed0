"""Carrying out a list of transfers on a node."""

from hpcwdl.attempt import Attempt, Command
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.fetcher.main import command
from hpcwdl.store.files import read_tail
from hpcwdl.store.folder import RunFolder
from hpcwdl.transfer.lists import FAULT

_STOPPED = (ErrorType.CANCELLED, ErrorType.NODE_FAILURE)
_FIRST_SIGNAL_CODE = 129


class FetchRunner:
    """Starts the fetcher as a command, so that the site's modules and set-up script give it Apptainer."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run

    def run(self, attempt: Attempt) -> None:
        """Fails only if the fetcher was killed, since only then would another attempt get further."""
        details, folder = attempt.shard.details, attempt.folder
        argv = command(self._run, details["list"], details["epoch"], attempt.allocation.partition)
        try:
            code = attempt.execute(Command(argv, folder.stdout, folder.stderr))
        except ShardError as error:
            if error.error_type in _STOPPED:
                raise
            attempt.outputs[FAULT] = str(error)
            return
        if code >= _FIRST_SIGNAL_CODE:
            raise ShardError(ErrorType.COMMAND_FAILED, f"the fetcher was killed by signal {code - 128}")
        if code:
            last_line = read_tail(folder.stderr, 1000).strip().rpartition("\n")[2]
            attempt.outputs[FAULT] = f"the fetcher exited with code {code}: {last_line}"

    def forget(self) -> None:
        """It keeps nothing."""
