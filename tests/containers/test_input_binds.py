"""Random trees of links, resolved as the kernel would through the binds that a view chooses."""

import os
import tempfile
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from hpcwdl.attempt import Command
from hpcwdl.containers.input_binds import FolderListings, InputBinds
from hpcwdl.paths import lineage

FOLDERS = ["home", "home/a", "home/a/b", "home/.c", "disk", "disk/d", "disk/d/e", "far/f/g"]


def resolve_inside(path, binds):
    """The host's file that a container with these binds finds at a path, or None."""

    def on_host(seen):
        above = next((up for up in lineage(seen) if up in binds), None)
        return above and binds[above] + seen[len(above) :]

    here, pending = "/", path.split("/")
    while pending:
        name = pending.pop(0)
        step = os.path.normpath(os.path.join(here, name))
        host = on_host(step)
        if host and os.path.islink(host):
            target = os.readlink(host)
            here, pending = "/" if target.startswith("/") else here, target.split("/") + pending
        elif os.path.exists(host or "") or step == "/" or any(step in lineage(seen) for seen in binds):
            here = step
        else:
            return None
    return on_host(here)


links = st.lists(st.tuples(st.sampled_from(FOLDERS), st.integers(0, 1000), st.booleans()), max_size=8)


@settings(max_examples=60)
@given(links, st.lists(st.integers(0, 1000), min_size=1, max_size=4))
def test_every_input_resolves_to_the_same_file(links, picks):
    with tempfile.TemporaryDirectory() as root, patch.dict(os.environ, HOME=f"{root}/home"):
        root = os.path.realpath(root)
        paths = [f"{root}/{folder}" for folder in FOLDERS]
        for folder in list(paths):
            os.makedirs(folder)
            os.close(os.open(f"{folder}/file", os.O_CREAT))
            paths.append(f"{folder}/file")
        for number, (folder, pick, is_relative) in enumerate(links):
            target, link = paths[-1 - pick % len(paths)], f"{root}/{folder}/link{number}"
            os.symlink(os.path.relpath(target, f"{root}/{folder}") if is_relative else target, link)
            paths += [link] + [link + path[len(target) :] for path in paths if path.startswith(target + "/")]
        files = [path for path in paths if os.path.isfile(path)]
        for pick in picks:
            path = files[-1 - pick % len(files)]
            view = InputBinds(f"{root}/run", [], Command([], "", "", reads=[path]), FolderListings())
            binds = {mount.target: mount.source for mount in view.mounts("", "")}
            assert resolve_inside(path, binds) == os.path.realpath(path)
            assert not set(binds.values()) & set(lineage(f"{root}/home"))
