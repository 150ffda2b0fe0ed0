"""Whether a process that left its name in a file is still at work."""

import os
from contextlib import suppress


def process_table() -> str:
    """A name for this host and pid namespace. Process ids can be compared only where it is equal."""
    with suppress(OSError):
        return f"{os.uname().nodename}-{os.stat('/proc/self/ns/pid').st_ino}"
    return os.uname().nodename


def is_alive(pid: int) -> bool:
    """Whether the process runs. One that has died and that its parent has not yet collected does not."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
        return not status.read().rpartition(b") ")[2].startswith(b"Z")
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        pass
    return True


def own_name() -> str:
    """A unique name for this process, which can be a file's name."""
    return f"{process_table()}@{os.getpid()}@{os.urandom(8).hex()}"


def has_exited(name: str) -> bool:
    """Whether the process with this `own_name` has exited. False where that cannot be told from here."""
    table, _, rest = name.partition("@")
    pid = rest.partition("@")[0]
    return table == process_table() and pid.isdecimal() and not is_alive(int(pid))
