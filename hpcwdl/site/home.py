"""A home that is a link on the machine that submits, where the nodes may know only the link's name."""

import os
from functools import cache

from hpcwdl.links import renamed
from hpcwdl.scheduler.connect import has_slurm
from hpcwdl.site.disks import Disks
from hpcwdl.site.settings import Site


def name_on_nodes(path: str, site: Site) -> str:
    """`path` is absolute. $HOME is the one name of the home that every node must know.

    A shared filesystem has the same path everywhere as a rule, but a disk that this machine serves does not.
    """
    home = os.path.abspath(os.path.expanduser("~"))
    return renamed(path, _target(home, site.executor, site.node.keep_home_link), home)


@cache
def _target(home: str, executor: str | None, keep: bool | None) -> str:
    """Where the link leads if its name is to be kept, and else the home itself."""
    real = os.path.realpath(home)
    if real == home or executor == "local" or not (executor or has_slurm(os.environ)):
        return home
    return real if keep or (keep is None and Disks(()).is_local(real)) else home
