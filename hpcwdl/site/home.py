"""A home that is a link on the machine that submits, where the nodes may know only the link's name."""

import os

from hpcwdl.links import renamed
from hpcwdl.scheduler.connect import has_slurm
from hpcwdl.site.disks import Disks
from hpcwdl.site.settings import Site


def name_on_nodes(path: str, site: Site) -> str:
    """`path` is absolute and has no links. $HOME is the one name of the home that every node must know.

    A shared filesystem has the same path everywhere as a rule, but a disk that this machine serves does not.
    """
    home = os.path.abspath(os.path.expanduser("~"))
    real = os.path.realpath(home)
    if real == home or site.executor == "local" or not (site.executor or has_slurm(os.environ)):
        return path
    keep = site.node.keep_home_link
    return renamed(path, real, home) if keep or (keep is None and Disks(()).is_local(real)) else path
