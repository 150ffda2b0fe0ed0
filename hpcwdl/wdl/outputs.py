"""Finding a task's output files once its command has ended."""

import os
import re
from collections.abc import Sequence

from hpcwdl.attempt import Attempt, Command, Mount
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import digest
from hpcwdl.transfer.urls import is_url
from hpcwdl.wdl.coercion import utf8
from hpcwdl.wdl.language import Type
from hpcwdl.wdl.places import WorkPlace

# What bash must take as it is: a character after a backslash, and any that is not part of a pattern.
_LITERAL = re.compile(r"\\(.)|[^\w*?\[\]{},.^!:/-]", re.DOTALL)


class OutputPlace(WorkPlace):
    def __init__(self, run: RunFolder, attempt: Attempt, exit_code: int, volumes: Sequence[Mount]) -> None:
        super().__init__(run, attempt.folder)
        self.attempt = attempt
        self.exit_code = exit_code
        self.volumes = sorted(volumes, key=lambda volume: -len(volume.target))

    def stream(self, name: str) -> str:
        return self.folder.stdout if name == "stdout" else self.folder.stderr

    def locate(self, path: str) -> str:
        return self._on_host(super().locate(path))

    def glob(self, pattern: str) -> list[str]:
        if pattern.startswith("/") and (moved := self._on_host(pattern)) != pattern:
            pattern = os.path.relpath(moved, self.folder.work)  # the run's own path is no pattern
        found = map(self.locate, _expand(pattern, self.folder.work))
        return [self._lasting(utf8(path)) for path in dict.fromkeys(found) if os.path.isfile(path)]

    def readable(self, path: str) -> str:
        path = super().readable(path)
        if not os.path.exists(path) and not (path := self._from_container(missing := path)):
            raise ShardError(ErrorType.OUTPUT, f"the command did not make {missing}")
        return path

    def declared(self, path: str, wdl_type: Type.Base) -> str | None:
        if is_url(path):
            return path
        try:
            if not path:
                raise ShardError(ErrorType.OUTPUT, "its path is empty")
            found = self.readable(path)
        except ShardError:
            if wdl_type.optional:
                return None
            raise
        if isinstance(wdl_type, Type.Directory) and not os.path.isdir(found):
            raise ShardError(ErrorType.OUTPUT, f"{found} is not a folder")
        return self._lasting(found)

    def _on_host(self, path: str) -> str:
        for volume in self.volumes:
            if f"{path}/".startswith(f"{volume.target}/"):
                return volume.source + path.removeprefix(volume.target)
        return path

    def _keeping_place(self, path: str) -> str:
        """Where a copy goes. Files that were siblings stay siblings."""
        source, name = os.path.split(path)
        folder = f"{self.folder.work}/kept-{digest(os.fsencode(source))[:8]}"
        os.makedirs(folder, exist_ok=True)
        return f"{folder}/{name}"

    def _lasting(self, path: str) -> str:
        """The path, or a copy if it leads into TMPDIR, which is about to be removed."""
        if os.path.dirname(path) == self.folder.work and not os.path.islink(path):
            return path
        if not (os.path.realpath(path) + "/").startswith(os.path.realpath(self.attempt.tmpdir) + "/"):
            return path
        import shutil

        kept = self._keeping_place(path)
        if not os.path.exists(kept):
            (shutil.copytree if os.path.isdir(path) else shutil.copy2)(path, kept)
        return kept

    def _from_container(self, path: str) -> str:
        """A copy of a file that only the container can see; empty if there is none."""
        inside = os.path.islink(path) or not path.startswith(self.run.path + "/")
        if not (self.attempt.images and inside):
            return ""
        kept = self._keeping_place(path)
        if not os.path.exists(kept):
            # The node records the last exit code, which must stay the command's.
            argv = ["sh", "-c", f'cp -RL -- "$0" "$1" 2>/dev/null; exit {self.exit_code}', path, kept]
            self.attempt.execute(
                Command(
                    argv,
                    self.folder.stdout,
                    self.folder.stderr,
                    image=self.attempt.images[0],
                    mounts=self.volumes,
                )
            )
        return kept if os.path.exists(kept) else ""


def _expand(pattern: str, folder: str) -> list[str]:
    """The specification defines `glob` by what bash does."""
    import subprocess

    word = _LITERAL.sub(lambda match: "'" + (match[1] or match[0]).replace("'", "'\\''") + "'", pattern)
    env = {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C.UTF-8"}
    argv = ["bash", "--norc", "-c", f"printf '%s\\0' {word}"]
    listed = subprocess.run(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True).stdout
    return os.fsdecode(listed).split("\0")[:-1]
