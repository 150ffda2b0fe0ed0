"""A command has all of its image, may write anywhere in it, and cannot reach other shards."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.images import make_root

from hpcwdl.containers.images import ImageStore
from hpcwdl.site.settings import ContainersTable


@pytest.fixture(params=["folder", "memory"])
def layered(request, make_element, sif, tmp_path):
    """Apptainer cannot keep a layer in the usual scratch folder of these tests, whose name has a comma."""
    return make_element(sif, **({"scratch": str(tmp_path / "scratch")} if request.param == "folder" else {}))


def test_writes_into_the_image_are_thrown_away(layered):
    assert layered.container() == layered.container()
    for change in (
        "mkdir -p /opt/tool /cromwell_root/x",
        "echo x >>/etc/of-the-image",
        "rm /usr/of-the-image",
    ):
        layered.says(change)
        assert (
            layered.says("cat /etc/of-the-image /usr/of-the-image; ls /opt") == "image\nimage\nof-the-image"
        )


def test_a_runtime_that_allows_no_layer_still_runs_commands(make_element, sif, apptainer, tmp_path):
    wrapper = tmp_path / "wrapper"
    refusal = 'case " $* " in *" --overlay "* | *" --writable-tmpfs "*) echo FATAL: no >&2; exit 255 ;; esac'
    wrapper.write_text(f'#!/bin/sh\n{refusal}\nexec {apptainer} "$@"')
    wrapper.chmod(0o755)
    element = make_element(sif, runtime=str(wrapper), scratch=str(tmp_path / "scratch"))
    assert "Read-only" in element("touch /opt/x").err
    assert element.container() == element.container()


def test_the_home_has_the_images_files(make_element, apptainer, tmp_path):
    root = make_root(tmp_path / "image")
    (root / "root/.cache/tool").mkdir(parents=True)
    (root / "root/.bashrc").write_text("NAME=bio")
    element = make_element(root)
    script = ". ~/.bashrc; echo $NAME $(ls ~/.cache); touch ~/.cache/new; echo NAME=other >>~/.bashrc"
    assert [element.says(script) for _ in range(2)] == ["bio tool"] * 2
    assert (root / "root/.bashrc").read_text() == "NAME=bio"


def test_the_home_is_the_one_that_the_image_names(make_element, registry, tmp_path):
    name, _ = registry.push("homely:1", env=["HOME=/opt"])
    settings = ContainersTable(cache=str(tmp_path / "cache"), pull_options=["--no-https"])
    element = make_element(ImageStore(settings, os.environ, print).obtain((name,)).path)
    assert element.says("cat ~/of-the-image") == "image"


def test_the_bind_paths_of_apptainer_conf_hold(make_element, sif, apptainer, tmp_path):
    built = subprocess.check_output([apptainer, "buildcfg"], text=True)
    conf = Path(shutil.copy(built.partition("APPTAINER_CONF_FILE=")[2].split("\n")[0], tmp_path))
    (data := tmp_path / "site/data").mkdir(parents=True)
    (data / "f").write_text("site")
    conf.write_text(f"{conf.read_text()}\nbind path = {data}:/refs\nbind path = {data.parent}\n")
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\nexec {apptainer} --config {conf} "$@"')
    wrapper.chmod(0o755)
    element = make_element(sif, runtime=str(wrapper))
    assert element.says(f"cat /refs/f {data}/f") == "sitesite"
    assert "Read-only" in element(f"touch {data}/f", reads=[f"{data}/f"]).err


def test_a_shard_cannot_reach_the_finished_shards_of_its_call(contained):
    containers, folders = set(), []
    for _ in range(3):
        script = (
            "rm -f ../../*/work/*; echo $PWD > out; pwd -P >> out; chmod 555 .; cut -d' ' -f22 /proc/1/stat"
        )
        containers.add(contained.says(script))
        folders.append(contained.folder)
    assert len(containers) == 1
    for folder in folders:
        assert Path(folder.work, "out").read_text() == f"{folder.work}\n" * 2
        assert sorted(os.listdir(folder.path)) == ["stderr", "stdout", "work"]


def test_idle_containers_make_way_for_a_command_that_needs_the_memory(contained):
    first = contained.container()
    with contained.shard("other", HPCWDL_MEMORY=str(100 << 20)):
        contained.execute("dd if=/dev/zero bs=60M count=1 2>/dev/null | sleep 0.7")
    assert contained.container() != first
