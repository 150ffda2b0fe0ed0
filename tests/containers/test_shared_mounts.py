"""Shards whose mounts are alike share a container, and cannot tell."""

import os
from pathlib import Path

import pytest

from hpcwdl.attempt import Mount
from hpcwdl.containers.shared_mounts import MOST_ENTRIES_MOVED, SwappedMounts

WHICH = "cut -d' ' -f22 /proc/1/stat"


def run_with_folder(element, script, *mounts):
    """The container that ran it, and the shard's folder that it saw at /out."""
    with element.shard():
        out = Path(element.folder.work, "out")
        out.mkdir()
        (out / "staged").write_text(element.folder.path[-1])
        result = element.execute(
            f"set -e; {WHICH}; {script}", mounts=[Mount(str(out), "/out", True), *mounts]
        )
    assert result.code == 0, result.err
    return result.out.strip(), out


def test_each_shard_sees_and_keeps_only_its_own_files(contained, tmp_path):
    (tmp_path / "ref").write_text("r")
    script = """
        test "$(ls -A /out)" = staged; test ! -e /tmp/litter
        mkdir /out/.d; cat /out/staged /ref > /out/.d/made; cmp /out/.d/made out/.d/made
        touch /tmp/litter; chmod 75$TASK_INDEX /out
    """
    runs = [run_with_folder(contained, script, Mount(str(tmp_path / "ref"), "/ref")) for _ in range(3)]
    contained.launcher.close()
    assert len({container for container, _ in runs}) == 1
    for index, (_, out) in enumerate(runs):
        assert (sorted(os.listdir(out)), (out / ".d/made").read_text()) == ([".d", "staged"], f"{index}r")
        assert out.stat().st_mode & 0o777 == 0o750 + index
    assert os.listdir(f"{contained.run.state}/spare-mounts") == []


@pytest.mark.parametrize("target", ["/ref", "/out/ref"])
def test_an_input_that_was_replaced_is_mounted_anew(contained, tmp_path, target):
    for text in "ab":
        (tmp_path / "new").write_text(text)
        source = str((tmp_path / "new").replace(tmp_path / "ref"))
        _, out = run_with_folder(contained, f"cp {target} /out/seen", Mount(source, target))
        assert (sorted(os.listdir(out)), (out / "seen").read_text()) == (["seen", "staged"], text)


def test_a_crowded_folder_stays_with_its_shard(contained):
    first, out = run_with_folder(contained, f"cd /out; touch $(seq {MOST_ENTRIES_MOVED})")
    second, _ = run_with_folder(contained, 'test "$(ls /out)" = staged')
    assert (first != second, len(os.listdir(out))) == (True, MOST_ENTRIES_MOVED + 1)


@pytest.mark.parametrize("failing", range(5))
def test_a_refused_rename_loses_nothing(tmp_path, monkeypatch, failing):
    out = tmp_path / "out"
    for name in "ab":
        (out / name).mkdir(parents=True)
    mounts, rename, calls = [Mount(str(out), "/out", True)], os.rename, iter(range(100))

    def refusing(old, new):
        if next(calls) == failing:
            raise PermissionError
        rename(old, new)

    monkeypatch.setattr(os, "rename", refusing)
    swapped = SwappedMounts(mounts, str(tmp_path / "spares"))
    assert not swapped.swap_out(mounts)
    swapped.close()
    assert (sorted(os.listdir(out)), os.listdir(tmp_path / "spares")) == (["a", "b"], [])
