"""A shared filesystem in memory, under /sim, that shows other hosts' writes late.

As on NFS, exclusive creation, `mkdir`, `link` and `rename` are decided by the server. These can be late by up
to `lag`: appended data, a journal's name in a listing, and a name that this host has found missing.
"""

import errno
import io
import itertools
import os
import stat
from collections import Counter
from types import SimpleNamespace

ROOT = "/sim"
_FIRST_DESCRIPTOR = 1 << 20
_FLUSHED_AFTER_A_KILL = 2.5


class Node:
    """A file, or a folder if it has `names`."""

    def __init__(self, number, host, made, is_folder=False):
        self.number, self.host, self.made, self.changed = number, host, made, made
        self.listed = made  # when other hosts' listings have it
        self.names = {} if is_folder else None
        self.data = bytearray()
        self.late = []  # [offset, host, when it shows] for each append that may not show yet
        self.links = 1


def _error(number, path):
    return OSError(number, os.strerror(number), path)


class Stream(io.RawIOBase):
    """What `open` gives for writing."""

    def __init__(self, files, descriptor):
        self._files, self._descriptor = files, descriptor

    def write(self, data):
        return self._files.write(self._descriptor, data, late=False)

    def fileno(self):
        return self._descriptor

    def tell(self):
        return self._files.lseek(self._descriptor, 0, os.SEEK_CUR)


class Content(io.BytesIO):
    """What `open` gives for reading."""

    def fileno(self):
        return self.node


class Filesystem:
    """Its public methods stand in for the functions of the same names."""

    CALLS = ("open", "close", "dup", "write", "lseek", "fsync", "fstat", "stat", "link", "unlink", "replace")
    CALLS += ("listdir", "mkdir", "utime")

    def __init__(self, world, lag):
        self._world, self.lag = world, lag
        self._numbers = itertools.count(_FIRST_DESCRIPTOR)
        self.nodes = {ROOT: Node(0, "", 0, is_folder=True)}
        self._descriptors = {}
        self._missing = {}  # by host and folder: until when each name is taken for missing
        self._unflushed = {}
        self.is_full = False
        self.prompt_hosts = set()  # they see appended data at once, so others can be behind their decisions
        self.operations = Counter()

    @staticmethod
    def owns(target):
        kind = type(target)
        return (
            target.startswith(ROOT)
            if kind is str
            else kind is Node or (kind is int and target >= _FIRST_DESCRIPTOR)
        )

    def _begin(self, operation, changes=False):
        self._world.step() if changes else self._world.check_alive()
        assert not (changes and self._world.current.read_only), f"a look at the run called {operation}"
        self.operations[operation] += 1

    def _find(self, path):
        world, (folder, _, name) = self._world, path.rpartition("/")
        missing = self._missing.setdefault((world.current.host, folder), {})
        if missing.get(name, 0) > world.now:
            raise _error(errno.ENOENT, path)
        if path not in self.nodes:
            missing[name] = world.now + self.lag
            raise _error(errno.ENOENT, path)
        return self.nodes[path]

    def _folder_for(self, path):
        """To change. The server's answer makes this host forget what it knew of the folder."""
        folder, _, name = path.rpartition("/")
        self._missing.pop((self._world.current.host, folder), None)
        if folder not in self.nodes:
            raise _error(errno.ENOENT, path)
        return self.nodes[folder].names, name

    def _add(self, path, node=None, is_folder=False):
        names, name = self._folder_for(path)
        if name in names:
            raise _error(errno.EEXIST, path)
        node = node or Node(next(self._numbers), self._world.current.host, self._world.now, is_folder)
        names[name] = self.nodes[path] = node
        return node

    def _remove(self, path):
        names, name = self._folder_for(path)
        if name not in names:
            raise _error(errno.ENOENT, path)
        del names[name]
        return self.nodes.pop(path)

    def _shown(self, node):
        now, host = self._world.now, self._world.current.host
        if host in self.prompt_hosts:
            return len(node.data)
        if node.late:
            node.late = [append for append in node.late if append[2] > now]
        return next((offset for offset, writer, _ in node.late if writer != host), len(node.data))

    def _lateness(self):
        return self._world.now + self.lag * self._world.random.random()

    def flush_after_kill(self, process):
        """As timing.KILLED_GRACE assumes of an element that Slurm reports as killed."""
        soon = self._world.now + _FLUSHED_AFTER_A_KILL
        for node, append in self._unflushed.pop(process.pid, ()):
            append[2], node.listed = min(append[2], soon), min(node.listed, soon)

    def open(self, path, flags, mode=0):
        if flags & os.O_DIRECTORY:
            self._begin("open")
            self._missing.pop((self._world.current.host, path), None)
            return next(self._numbers)
        self._begin("open", changes=True)
        if flags & os.O_EXCL or path not in self.nodes:
            node = self._add(path)
            if path.endswith(".journal"):
                node.listed = self._lateness()
        self._descriptors[descriptor := next(self._numbers)] = self.nodes[path]
        return descriptor

    def open_stream(self, target, mode="r", *_, **__):
        if mode == "rb":
            self._begin("open")
            node = self._find(target)
            content = Content(node.data[: self._shown(node)])
            content.node = node
            return content
        if isinstance(target, str):
            target = self.open(target, os.O_EXCL * ("x" in mode))
        return Stream(self, target)

    def write(self, descriptor, data, late=True):
        self._begin("write", changes=True)
        node, process = self._descriptors[descriptor], self._world.current
        if self.is_full and process.thread:
            raise _error(errno.EDQUOT, None)
        if late and self.lag:
            node.late.append(append := [len(node.data), process.host, self._lateness()])
            self._unflushed.setdefault(process.pid, []).append((node, append))
        node.data += data
        node.changed = self._world.now
        return len(data)

    def dup(self, descriptor):
        return descriptor

    def close(self, descriptor):
        pass

    fsync = close

    def lseek(self, descriptor, *_):
        return len(self._descriptors[descriptor].data)

    def fstat(self, node):
        node = self._descriptors.get(node, node)
        kind = stat.S_IFREG if node.names is None else stat.S_IFDIR
        facts = {"st_size": self._shown(node), "st_mtime_ns": int(node.changed * 1e9), "st_nlink": node.links}
        return SimpleNamespace(st_mode=kind, st_ino=node.number, st_dev=0, **facts)

    def stat(self, path):
        self._begin("stat")
        return self.fstat(self._find(path))

    def link(self, source, place):
        self._begin("link", changes=True)
        self._add(place, self.nodes[source]).links += 1

    def unlink(self, path):
        self._begin("unlink", changes=True)
        self._remove(path).links -= 1

    def replace(self, source, place):
        self._begin("rename", changes=True)
        node = self._remove(source)
        if place in self.nodes:
            self._remove(place)
        self._add(place, node)

    def listdir(self, path):
        self._begin("list")
        now, host = self._world.now, self._world.current.host
        self._missing.pop((host, path), None)
        names = self._find(path).names
        return [name for name, node in names.items() if node.listed <= now or node.host == host]

    def mkdir(self, path, mode=0):
        self._begin("mkdir", changes=True)
        self._add(path, is_folder=True)

    def utime(self, path):
        self._begin("touch", changes=True)
        self._find(path).changed = self._world.now

    def rmtree(self, path, **_):
        self._begin("unlink", changes=True)
        for name in list(self.nodes[path].names or ()):
            self.rmtree(f"{path}/{name}")
        self._remove(path)
