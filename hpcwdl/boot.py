"""Enters hpcwdl from a job script: python -I -S boot.py FOLDER... -- MODULE ARGUMENT...

The interpreter ignores the job's PYTHONPATH and PYTHONHOME, which belong to the tasks, and finds its
packages where the submitting process found them.
"""

import gc
import os
import sys


def command(module: str, *arguments: str) -> list[str]:
    """The command line that calls `main` of one of our modules."""
    folders = [os.path.dirname(os.path.dirname(os.path.abspath(__file__)))]
    # The first entry is the calling script's folder or the current one.
    folders += [os.path.abspath(folder) for folder in sys.path[1:] if os.path.isdir(folder)]
    own = [folder for folder in dict.fromkeys(folders) if not _is_standard(folder)]
    python, script = installation()
    return [python, "-I", "-S", script, *map(_through_home, own), "--", module, *arguments]


def installation() -> tuple[str, str]:
    """The paths of Python and of this file, as the nodes know them."""
    return _through_home(sys.executable), _through_home(os.path.abspath(__file__))


def _through_home(path: str) -> str:
    """The path by way of $HOME. Where that is a link, the nodes may not know the path that it leads to."""
    from hpcwdl.links import renamed  # as a script, this file cannot find the package yet

    home = os.path.abspath(os.path.expanduser("~"))
    return renamed(path, os.path.realpath(home), home)


def _is_standard(folder: str) -> bool:
    library = os.path.dirname(os.__file__)
    return folder in (library, os.path.join(library, "lib-dynload"))


if __name__ == "__main__":
    gc.disable()  # imports are a large share of a short job, and make no garbage
    split = sys.argv.index("--")
    sys.path += sys.argv[1:split]
    __import__(sys.argv[split + 1])
    status = sys.modules[sys.argv[split + 1]].main(*sys.argv[split + 2 :])
    try:
        sys.stdout.flush()
    finally:
        os._exit(status)  # tearing down costs time
