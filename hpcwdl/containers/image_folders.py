"""What an image has at the paths where a task wants to write."""

import os
import re
from collections.abc import Callable, Sequence

from hpcwdl.attempt import Mount
from hpcwdl.paths import lineage

# Prints a word for each argument, then the container's mounts. It needs no program but the shell.
_SURVEY = """for path; do
    kind=empty
    if [ -h "$path" ]; then kind=link; fi
    for entry in "$path"/* "$path"/.[!.]*; do
        if [ $kind = empty ] && { [ -e "$entry" ] || [ -h "$entry" ]; }; then kind=full; fi
    done
    echo $kind
done
while read -r _ point _; do printf '%s\\n' "$point"; done </proc/self/mounts"""


class ImageFolders:
    """Remembers the answers for one image, since each question costs the start of a container."""

    def __init__(self) -> None:
        # "full", "empty" (or absent, or a file), "link", or "mount" for what is not the image's own.
        self._kinds: dict[str, str] = {}

    def learn(self, targets: Sequence[str], ask: Callable[[Sequence[str]], bytes]) -> None:
        """`ask` gives what a command prints in the image."""
        unknown = [target for target in targets if self._kind(target) is None]
        if paths := sorted({path for target in unknown for path in lineage(target)}):
            lines = ask(["/bin/sh", "-c", _SURVEY, "sh", *paths]).split(b"\n")
            self._kinds |= zip(paths, map(os.fsdecode, lines), strict=False)
            for line in lines[len(paths) :]:
                point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), line)
                self._kinds[os.fsdecode(point)] = "mount"

    def needs_layer(self, mount: Mount) -> bool:
        kind = self._kind(mount.target)
        return kind == "full" or (kind == "empty" and (mount.as_link or not os.path.isdir(mount.source)))

    def is_full(self, target: str) -> bool:
        return self._kind(target) == "full"

    def _kind(self, target: str) -> str | None:
        """That of the first path on the way to it that is not a folder with the image's files in it."""
        kinds = map(self._kinds.get, reversed(list(lineage(target))))
        return next((kind for kind in kinds if kind != "full"), "full")
