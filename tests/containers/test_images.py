import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.containers.images import ImageStore, cache_name
from hpcwdl.containers.references import anchor, parse_reference
from hpcwdl.containers.runtime import find_runtime
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Image
from hpcwdl.site.settings import ContainersTable

DIGEST = "sha256:" + "ab" * 32


@pytest.fixture
def store(tmp_path):
    """Offline unless told otherwise, so that no name can lead to a public registry."""

    def make(notify=print, offline=True, **settings):
        usual = {"cache": str(tmp_path / "my cache"), "pull_options": ["--no-https"], "offline": offline}
        return ImageStore(ContainersTable(**usual | settings), os.environ, notify)

    return make


def test_spellings_of_one_image_share_a_key():
    names = ["ubuntu", "ubuntu:latest", "docker://docker.io/ubuntu", "index.docker.io/library/ubuntu:latest"]
    assert {parse_reference(name).key for name in names} == {"docker://docker.io/library/ubuntu:latest"}
    assert parse_reference("ubuntu:20.04").shown == "docker://ubuntu:20.04"
    assert parse_reference(f"a/b:1@{DIGEST}").key == parse_reference(f"a/b@{DIGEST}").key


def test_different_images_never_share_a_file():
    names = [
        "a/b_c:1",
        "a_b/c:1",
        "a/b:c_1",
        "a/b:C_1",
        "x.org/a/b:c_1",
        "oras://a/b:c_1",
        "library://a/b:c_1",
    ]
    assert len({cache_name(parse_reference(name)).lower() for name in names}) == len(names)


@given(st.text() | st.from_regex(r"(docker://|https://|oras://)?[a-z./:@_-]{1,300}", fullmatch=True))
def test_any_name_is_refused_or_has_a_plain_file_name(name):
    try:
        reference = parse_reference(name)
    except ValueError:
        return
    file_name = cache_name(reference)
    assert "://" in reference.shown
    assert "/" not in file_name and len(file_name) < 120 and not file_name.startswith(".")


def test_local_images_and_lists(store, tmp_path, monkeypatch):
    (image := tmp_path / "my tools.sif").touch()
    monkeypatch.chdir(tmp_path)
    for name in (str(image), image.as_uri(), "my tools.sif", "./my tools.sif"):
        assert store().obtain(("/missing.sif", "not cached", name)) == Image(f"file://{image}", str(image))
    assert store().obtain((str(tmp_path),)).path == str(tmp_path)


def test_only_relative_paths_are_anchored():
    assert [anchor(name, "/a/b") for name in ("t.sif", "../box")] == ["/a/b/t.sif", "/a/box"]
    assert all(anchor(name, "/a") == name for name in ("lab/tool:1", "/t.sif", "oras://lab/t.sif", "~/t.sif"))


def test_the_site_names_local_copies(store, tmp_path):
    (image := tmp_path / "u.sif").touch()
    images = store(images={"ubuntu:20.04": str(image), "gone": "/missing.sif"})
    name = "docker://docker.io/library/ubuntu:20.04"
    assert images.obtain((name,)) == Image(name, str(image))
    with pytest.raises(ShardError, match=r"/missing\.sif does not exist"):
        images.obtain(("gone",))


def test_every_failure_in_a_list_is_explained(store):
    with pytest.raises(ShardError, match=r"offline; run `hpcwdl pull`.*Not Valid: not a valid") as raised:
        store().obtain(("tool:1", "Not Valid"))
    assert raised.value.error_type is ErrorType.CONTAINER


def test_concurrent_runs_pull_once(store, registry, tmp_path):
    name, _ = registry.push("lab/once:1")
    (cache := tmp_path / "my cache").mkdir()
    cache.chmod(0o2770)
    said, umask = [], os.umask(0o077)
    try:
        with ThreadPoolExecutor(4) as pool:
            (image,) = set(pool.map(lambda _: store(said.append, offline=False).obtain((name,)), range(4)))
    finally:
        os.umask(umask)
    assert image.reference == f"docker://{name}"
    assert said.count(f"Pulling docker://{name}") == registry.layer_downloads("lab/once") == 1
    assert list(cache.iterdir()) == [Path(image.path)]
    assert os.stat(image.path).st_mode & 0o777 == 0o640


def test_a_digest_then_an_offline_site(store, registry, tmp_path):
    name, digest = registry.push("pinned:1")
    pulled = store(offline=False).obtain((f"{name}@{digest}",))
    shutil.move(tmp_path / "my cache", tmp_path / "site")
    found = store(read_only_caches=[str(tmp_path / "site")]).obtain((f"{name[:-2]}@{digest}",))
    assert found.path == str(tmp_path / "site" / Path(pulled.path).name)


def test_a_failed_pull_is_tried_once_and_leaves_nothing(store, registry, tmp_path):
    said = []
    images = store(said.append, offline=False)
    for _ in range(2):
        with pytest.raises(ShardError, match=r"(?i)manifest.unknown.*hpcwdl pull"):
            images.obtain((f"{registry.address}/missing:1",))
    assert (len(said), os.listdir(tmp_path / "my cache")) == (1, [])


def test_an_unusable_cache(store, registry, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ShardError, match=r"containers\.cache"):
        store(offline=False, cache=f"{tmp_path}/file/cache").obtain((f"{registry.address}/any:1",))


def test_find_runtime(tmp_path):
    env = {"PATH": str(tmp_path)}
    assert find_runtime(None, env) is None
    for name in ("singularity", "apptainer"):
        (tmp_path / name).touch(0o755)
        assert find_runtime(None, env) == str(tmp_path / name)
    assert find_runtime("singularity", env) == find_runtime(f"{tmp_path}/singularity", {}) is not None
    assert find_runtime("podman", env) is None


@pytest.mark.slow
def test_a_tag_is_pulled_anew_on_request_with_layers_in_the_users_cache(registry, tmp_path):
    settings = ContainersTable(cache=str(tmp_path / "images"), pull_options=["--no-https"])
    env = os.environ | {"APPTAINER_CACHEDIR": str(tmp_path / "layers")}
    contents = []
    for version, refresh in ((1, False), (2, False), (2, True)):
        name, _ = registry.push("moving:latest", env=[f"TOOL_VERSION={version}"])
        image = ImageStore(settings, env, print, refresh=refresh).obtain((name,))
        contents.append(b"TOOL_VERSION=2" in Path(image.path).read_bytes())
    assert contents == [False, False, True]
    assert list(tmp_path.glob("layers/cache/blob/blobs/sha256/*"))
    assert os.listdir(tmp_path / "images") == [Path(image.path).name]


def test_finding_an_image_never_pulls(store, tmp_path):
    (image := tmp_path / "t.sif").touch()
    images = store(offline=False, runtime="/missing")
    assert images.find(("/missing.sif", str(image))).path == str(image)
    assert images.find(("127.0.0.1:1/tool:1", str(image))) is None
    with pytest.raises(ShardError, match="does not exist"):
        images.find(("/missing.sif",))


@pytest.mark.slow
def test_a_pull_that_fails_late_keeps_its_layers_for_the_next(registry, apptainer, tmp_path):
    name, _ = registry.push("resumed:1")
    (failing := tmp_path / "apptainer").write_text(f'#!/bin/sh\n{apptainer} "$@"; exit 1')
    failing.chmod(0o755)
    settings = {"cache": str(tmp_path / "images"), "pull_options": ["--no-https"]}
    with pytest.raises(ShardError):
        ImageStore(ContainersTable(runtime=str(failing), **settings), os.environ, print).obtain((name,))
    image = ImageStore(ContainersTable(**settings), os.environ, print).obtain((name,))
    assert registry.layer_downloads("resumed") == 1
    assert os.listdir(tmp_path / "images") == [Path(image.path).name]


def test_no_pull_begins_once_the_store_is_stopped(store, tmp_path):
    (slow := tmp_path / "apptainer").write_text(f"#!/bin/sh\necho >>{tmp_path}/pulls; exec sleep 5")
    slow.chmod(0o755)
    images = store(offline=False, runtime=str(slow))
    with ThreadPoolExecutor() as pool:
        obtained = pool.submit(images.obtain, ("localhost/first", "localhost/second"))
        while not (tmp_path / "pulls").exists():
            time.sleep(0.01)
        images.stop()
        assert isinstance(obtained.exception(), ShardError)
    assert (tmp_path / "pulls").read_text() == "\n"
