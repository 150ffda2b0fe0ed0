"""The part of a site probe that runs on the node, through the launcher that tasks use."""

import os

import msgspec
from msgspec import Struct

from hpcwdl.attempt import Command
from hpcwdl.containers.launcher import Launcher
from hpcwdl.containers.runtime import complaint, find_runtime, missing_runtime
from hpcwdl.errors import HpcwdlError
from hpcwdl.model import Image, NodeSettings
from hpcwdl.store.files import read_bytes, read_tail
from hpcwdl.store.folder import RunFolder, ShardFolder

NOT_TRIED = 77  # an exit status


class Order(Struct):
    settings: NodeSettings
    image: Image | None


def main(order_file: str, check: str) -> int:
    """`check` is python, which passes by getting this far, task or container."""
    if check == "python":
        return 0
    order = msgspec.json.decode(read_bytes(order_file), type=Order)
    if check == "container":
        runtime = find_runtime(order.settings.runtime, os.environ)
        if runtime is None:
            print(missing_runtime(order.settings.runtime))
            return 1 if order.settings.runtime or order.image else NOT_TRIED
        if order.image is None:
            print(f"{runtime} is there; name an image with --image to start it")
            return NOT_TRIED
    try:
        return _run_nothing(os.path.dirname(order_file), order, check)
    except (HpcwdlError, OSError) as error:
        print(" ".join(str(error).split()))
        return 1


def _run_nothing(run_folder: str, order: Order, check: str) -> int:
    folder = ShardFolder(f"{run_folder}/{check}")
    os.makedirs(folder.work)
    image = order.image if check == "container" else None
    launcher = Launcher(RunFolder(run_folder), order.settings, False)
    try:
        with launcher.shard(folder, {}):
            finished = launcher.execute(Command(["sh", "-c", ":"], folder.stdout, folder.stderr, image=image))
    finally:
        launcher.close()
    print(complaint(read_tail(folder.stderr, 4096)))
    return int(finished.exit_code != 0)
