"""An element's private folder on the node's scratch, and listing and removing what is in it."""

import os
import zlib
from collections.abc import Container
from contextlib import suppress

from hpcwdl.liveness import is_alive, process_table

LONGEST_INHERITED_TMPDIR = 50  # a socket's whole path must fit in about 100 bytes


class Scratch:
    """An element's folder on scratch. Each shard and container gets a numbered folder in it."""

    def __init__(self, setting: str | None) -> None:
        base = _base(setting)
        hidden = "." * (base in ("/tmp", "/var/tmp"))  # from a task's `rm -rf /tmp/*`
        prefix = f"{hidden}hpcwdl-{_process_table_tag()}-"
        self.path = f"{base}/{prefix}{os.getpid()}-{os.urandom(2).hex()}"
        os.mkdir(self.path, 0o700)
        self.tmpdirs = f"{self.path}/t"  # the only part that containers see
        os.mkdir(self.tmpdirs, 0o700)
        self._made = 0
        self._next_tmpdir = ""
        self._tmpdir_changed = 0
        _remove_abandoned(base, prefix)

    def new_folder(self) -> str:
        os.mkdir(path := self._new_name(self.path), 0o700)
        return path

    def take_tmpdir(self) -> str:
        """An empty folder under a new name. Raises FileNotFoundError if a task has emptied /tmp."""
        path, self._next_tmpdir = self._next_tmpdir, ""
        if not path:
            os.mkdir(path := self._new_name(self.tmpdirs), 0o700)
        self._tmpdir_changed = os.lstat(path).st_ctime_ns
        return path

    def drop_tmpdir(self, path: str) -> None:
        """Remove a TMPDIR. One that was never used is renamed for the next shard, which is much cheaper."""
        with suppress(OSError):
            status = os.lstat(path)
            # The time alone may be too coarse to show a change.
            is_as_made = status.st_ctime_ns == self._tmpdir_changed and status.st_mode & 0o777 == 0o700
            if is_as_made and not os.listdir(path):
                os.rename(path, renamed := self._new_name(self.tmpdirs))
                self._next_tmpdir = renamed
                return
        remove(path)

    def _new_name(self, parent: str) -> str:
        self._made += 1
        return f"{parent}/{self._made}"


def _base(setting: str | None) -> str:
    """Where to make the folder: the site's `scratch`, unless that names an unset variable, else TMPDIR."""
    if setting and "$" not in (expanded := os.path.expandvars(os.path.expanduser(setting))):
        os.makedirs(expanded, exist_ok=True)
        return os.path.realpath(expanded)
    inherited = os.environ.get("TMPDIR", "")  # may be the login node's
    usable = len(inherited) <= LONGEST_INHERITED_TMPDIR and os.access(inherited, os.W_OK | os.X_OK)
    return os.path.realpath(inherited if usable else "/tmp")


def _process_table_tag() -> str:
    """Names this host and PID namespace. Scratch may be shared, and process ids hold only within one."""
    return f"{zlib.crc32(process_table().encode()):08x}"


def _remove_abandoned(base: str, prefix: str) -> None:
    """Remove the folders of this user's elements that were killed before they could clean up."""
    with suppress(OSError):
        for name in os.listdir(base):
            if name.startswith(prefix) and (pid := name[len(prefix) :].partition("-")[0]).isdecimal():
                with suppress(OSError):
                    if not is_alive(int(pid)) and os.lstat(f"{base}/{name}").st_uid == os.geteuid():
                        remove(f"{base}/{name}")


def remove(path: str) -> None:
    """Remove a file or a tree as far as possible, read-only folders too. Links are not followed."""
    for quick in (os.rmdir, os.unlink):
        with suppress(OSError):
            return quick(path)
    import shutil

    shutil.rmtree(path, ignore_errors=True)
    if os.path.isdir(path) and not os.path.islink(path):
        _make_writable(path)
        shutil.rmtree(path, ignore_errors=True)
    return None


def _make_writable(folder: str) -> None:
    with suppress(OSError):
        os.chmod(folder, 0o700)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                _make_writable(entry.path)


def empty(folder: str, keep: Container[str]) -> int:
    """Remove all from a folder but the paths in `keep`, and count those."""
    kept = 0
    for entry in list(os.scandir(folder)):
        if entry.path not in keep:
            remove(entry.path)
        else:
            kept += 1 + (empty(entry.path, keep) if entry.is_dir(follow_symlinks=False) else 0)
    return kept


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    """Empty if the folder cannot be listed."""
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
