"""The part of a site probe that runs on the node, through the launcher that tasks use."""

import os

import msgspec
from msgspec import Struct

from hpcwdl.attempt import Command, Mount
from hpcwdl.containers.launcher import Launcher
from hpcwdl.containers.runtime import error_summary, find_runtime, missing_runtime
from hpcwdl.errors import HpcwdlError
from hpcwdl.model import Image, NodeSettings
from hpcwdl.store.files import read_bytes, read_tail
from hpcwdl.store.folder import RunFolder, ShardFolder

NOT_TRIED = 77  # an exit status


class ProbeSpec(Struct):
    """The settings and the image that a probe job is to try."""

    settings: NodeSettings
    image: Image | None


def main(spec_file: str, check: str) -> int:
    """Run one check: "python", which passes by getting this far, "task" or "container"."""
    if check == "python":
        return 0
    spec = msgspec.json.decode(read_bytes(spec_file), type=ProbeSpec)
    settings = spec.settings
    if check == "container" and not find_runtime(
        settings.runtime, os.environ, settings.setup, settings.modules
    ):
        print(missing_runtime(settings.runtime))
        return 1 if settings.runtime or spec.image else NOT_TRIED
    folder = ShardFolder(f"{os.path.dirname(spec_file)}/{check}")
    command = Command(["sh", "-c", ":"], folder.stdout, folder.stderr)
    try:
        os.makedirs(folder.work)
        if check == "container":
            command.image, command.mounts = (
                (spec.image, []) if spec.image else _image_of_host_programs(folder)
            )
        return _run(command, folder, settings)
    except (HpcwdlError, OSError) as error:
        print(" ".join(str(error).split()))
        return 1


def _image_of_host_programs(folder: ShardFolder) -> tuple[Image, list[Mount]]:
    """An empty image with the node's own programs mounted in it, which needs no network."""
    root = f"{os.path.dirname(folder.path)}/image"
    mounts = [Mount(path, path) for path in ("/usr", "/bin", "/lib", "/lib64") if os.path.isdir(path)]
    for name in ("/etc", "/dev", "/proc", "/sys", "/tmp", *(mount.target for mount in mounts)):
        os.makedirs(root + name)
    return Image(f"file://{root}", root), mounts


def _run(command: Command, folder: ShardFolder, settings: NodeSettings) -> int:
    launcher = Launcher(RunFolder(os.path.dirname(folder.path)), settings, False)
    try:
        with launcher.shard(folder, {}):
            finished = launcher.execute(command)
    finally:
        launcher.close()
    print(error_summary(read_tail(folder.stderr, 4096)))
    return int(finished.exit_code != 0)
