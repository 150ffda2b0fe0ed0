"""What a TES executor, a dsub row or a Tibanna command may do with its declared paths."""

import gzip
import os

import pytest
from support.batches import IMAGE, job
from support.images import make_root

LARGE = "line\n" * (1 << 18) + "end\n"
# `eval` hides the command from hpcwdl.
UNSEEN = 'eval "$DO"'


def sh(text, **fields):
    return {"image": IMAGE, "command": ["sh", "-c", text], **fields}


@pytest.fixture(params=["host", "container"])
def gnu_lab(request, lab):
    if request.param == "container":
        lab.use_containers(request.getfixturevalue("gnu_sif"))
    return lab


@pytest.mark.parametrize("seen", [True, False])
def test_commands_that_change_an_input(gnu_lab, seen):
    lab = gnu_lab
    lab.put("data/a", LARGE), lab.put("data/tree/sub/b", LARGE)
    expected = {
        "mv /in/a /out/x && echo more >> /out/x && tail -1 /out/x": "more",
        "rm /in/a && echo gone": "gone",
        "gzip /in/a && gzip -dc /in/a.gz | tail -1": "end",
        "ln /in/a /out/x && tail -1 /out/x": "end",
        "sed -i s/end/last/ /in/a; tail -1 /in/a": "last",
        "echo more >> /in/a; tail -1 /in/a": "more",
        "echo index > /in/a.idx; cat /in/a.idx": "index",
        "echo more >> /tree/sub/b; tail -1 /tree/sub/b": "more",
        "echo new > /tree/sub/c; rm /tree/sub/b; ls /tree/sub": "c",
    }
    template = {
        "inputs": [{"url": "data/a", "path": "/in/a"}, {"url": "data/tree", "path": "/tree"}],
        "executors": [sh(UNSEEN if not seen else "{% DO %}", stdout="/out/said")],
        "outputs": [{"path": "/out/said", "url": "said/{% TASK_INDEX %}"}],
    }
    lab.succeed({"template": template, "vars": [{"DO": text} for text in expected]}, "--max-parallel", 1)
    assert [lab.read(f"said/{n}").strip() for n in range(len(expected))] == list(expected.values())
    assert lab.files("data") == {"a": LARGE, "tree/sub/b": LARGE}
    assert not (seen and list(lab.run.glob("calls/*/*/stderr.1")))


def test_a_large_input_that_is_only_read_is_not_copied(gnu_lab):
    file = gnu_lab.put("a", LARGE)
    task = {
        "inputs": [{"url": "a", "path": "/w/a"}],
        "executors": [sh("gzip -c /w/a > /w/a.gz; stat -L -c %i /w/a")],
        "outputs": [{"path": "/w/a.gz", "url": "out"}],
    }
    gnu_lab.succeed(task)
    assert gnu_lab.stdout("task") == f"{file.stat().st_ino}\n"


def test_dsubs_own_example(gnu_lab):
    text = os.urandom(2 << 20).hex()
    gnu_lab.put("buckets/my-data/s.txt.gz", gzip.compress(text.encode(), 1))
    table = gnu_lab.put("t.tsv", "--input IN\t--output OUT\ngs://my-data/s.txt.gz\tgs://my-results/*.txt\n")
    gnu_lab.succeed({"executors": [sh('gunzip "$IN" && mv "${IN%.gz}" "${OUT%/*}"')]}, "--rows", table)
    assert gnu_lab.files("buckets/my-results") == {"s.txt": text}
    assert os.listdir(gnu_lab.folder / "buckets/my-data") == ["s.txt.gz"]


def test_a_large_input_of_tibanna(gnu_lab):
    text = LARGE * 14
    gnu_lab.put("buckets/my-data/a", text), (read := gnu_lab.put("buckets/my-data/b", text))
    files = {"a": "s3://my-data/a", "file:///data1/shell/b": "s3://my-data/b"}
    gnu_lab.succeed(
        job("echo x >> /data1/input/a; tail -1 /data1/input/a; stat -L -c %i b", input_files=files)
    )
    assert gnu_lab.stdout("job") == f"x\n{read.stat().st_ino}\n"
    assert gnu_lab.read("buckets/my-data/a") == text


def test_an_output_does_not_hide_the_images_files(lab, sif, tmp_path):
    root = make_root(tmp_path / "image")
    (root / "data").mkdir()
    (root / "data/model").write_text("model\n")
    lab.use_containers(root)
    template = {
        "inputs": [{"content": "given\n", "path": "/data/in"}],
        "executors": [
            sh("test ! -e /data/result && cat /data/model /data/in > /data/part; rm /data/in"),
            sh("test ! -e /data/in && mv /data/part /data/result; echo top > /t"),
            sh("test ! -e /t || exit; echo top > /t; mv /t /top; ln -s model /data/l"),
        ],
        "outputs": [
            {"path": path, "url": f"out/{{% TASK_INDEX %}}{path}"}
            for path in ("/data/result", "/top", "/data/l")
        ],
    }
    lab.succeed(template, "--repeat", 2, "--max-parallel", 1)
    for index in range(2):
        assert lab.files(f"out/{index}") == {
            "data/result": "model\ngiven\n",
            "top": "top\n",
            "data/l": "model\n",
        }
    assert os.listdir(root / "data") == ["model"]


@pytest.mark.parametrize(
    ("folder", "output"),
    [
        ("/work/asm", {"type": "DIRECTORY"}),
        ("/asm", {"type": "DIRECTORY"}),
        ("/work/asm", {"path": "/work/asm/a"}),
    ],
)
def test_a_tool_may_make_its_own_output_folder(each_lab, folder, output):
    url = "out/{% TASK_INDEX %}" + "/a" * ("path" in output)
    template = {"executors": [sh(UNSEEN)], "outputs": [{"path": folder, "url": url, **output}]}
    rows = [{"DO": f"mkdir {folder} && echo a > {folder}/a"}] * 2
    each_lab.succeed({"template": template, "vars": rows}, "--max-parallel", 1)
    assert each_lab.files("out") == {"0/a": "a\n", "1/a": "a\n"}
    assert len(list(each_lab.run.glob("calls/*/*/stderr.1"))) == 1


def test_the_site_names_an_image_for_a_task_that_has_none(lab, sif):
    lab.use_containers(sif)
    lab.tables = f'[tasks.task]\ncontainer = "{IMAGE}"'
    lab.succeed({"executors": [{"command": ["cat", "/etc/of-the-image"]}]})
    assert lab.stdout("task") == "image\n"
