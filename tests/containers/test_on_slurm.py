"""Containers and URLs through the installed command, on real Slurm."""

import json
import os

import pytest
from support.cluster import until

pytestmark = pytest.mark.usefixtures("slurm")

PIPELINE = """version 1.0
workflow w {
  input { String image  Array[File] files  File listed }
  scatter (file in files) { call read { input: image = image, file = file } }
  call join { input: image = image, parts = read.part, listed = listed }
  output { String joined = join.text  Array[String] images = read.used }
}
task read {
  input { String image  File file }
  command <<<
    set -e
    [ -z "$LOGIN_SECRET" ] && [ ! -e ~/seen ] && [ ! -e /tmp/seen ] && touch '~{file}' || exit 9
    touch ~/seen /tmp/seen
    cat '~{file}' '~{file}.idx' > part
  >>>
  runtime { docker: image  memory: "512 MB" }
  output { File part = "part"  String used = select_first([wdl.runtime.container]) }
}
task join {
  input { String image  Array[File] parts  File listed }
  command <<<
    while read -r part; do cat "$part"; done < '~{write_lines(parts)}'
    cat '~{listed}' /opt/of-the-image
  >>>
  runtime { docker: image  memory: "512 MB" }
  output { String text = read_string(stdout()) }
}
"""


def write_task(folder, image, command, runtime='memory: "512 MB"'):
    (folder / "t.wdl").write_text(
        f'version 1.1\ntask t {{ command <<< {command} >>>\nruntime {{ container: "{image}"\n{runtime} }}\n'
        "output { String said = read_string(stdout()) } }"
    )
    return "t.wdl"


def write_site(folder, **containers):
    lines = [f"{key} = {json.dumps(value)}" for key, value in containers.items()]
    (folder / "site.toml").write_text("\n".join(["[containers]", *lines]))
    return "--site", "site.toml"


def test_a_pipeline_with_a_pulled_image_and_awkward_paths(hpcwdl, registry, web, tmp_path):
    name, _ = registry.push("pipeline:1")
    files = [tmp_path / f"in, é: {n}/reads" for n in range(6)]
    for n, file in enumerate(files):
        file.parent.mkdir()
        file.write_text(str(n))
        file.with_suffix(".idx").write_text("i")
    inputs = {"image": name, "files": list(map(str, files)), "listed": web.put("listed.txt", "web ")}
    (tmp_path / "w.wdl").write_text(PIPELINE)
    (tmp_path / "i.json").write_text(json.dumps(inputs))
    site = write_site(tmp_path, pull_options=["--no-https"])
    arguments = ("w.wdl", "-i", "i.json", "--dir", 'my "run", 1:', "--wait", *site)
    outputs = json.loads(hpcwdl("submit", *arguments, env={"LOGIN_SECRET": "1"}).stdout)
    assert outputs == {"w.joined": "0i1i2i3i4i5iweb image", "w.images": [f"docker://{name}"] * 6}
    assert (registry.layer_downloads("pipeline"), web.requests) == (1, ["/listed.txt"])


def test_pull_then_run_offline(hpcwdl, registry, tmp_path):
    task = write_task(tmp_path, registry.push("ahead:1", env=["TOOL=2.0"])[0], "echo $TOOL")
    cache = str(tmp_path / "images")
    refused = hpcwdl("submit", task, "--wait", *write_site(tmp_path, offline=True), check=False)
    assert refused.returncode and "hpcwdl pull" in refused.stderr
    hpcwdl("pull", task, *write_site(tmp_path, cache=cache, pull_options=["--no-https"]))
    site = write_site(tmp_path, offline=True, read_only_caches=[cache])
    assert json.loads(hpcwdl("submit", task, "--wait", *site).stdout) == {"t.said": "2.0"}


def test_granted_gpus_are_visible(hpcwdl, sif, tmp_path):
    task = write_task(tmp_path, sif, "echo $CUDA_VISIBLE_DEVICES $HPCWDL_GPU", 'gpuCount: 2 memory: "512 MB"')
    assert json.loads(hpcwdl("submit", task, "--wait").stdout) == {"t.said": "0,1 2"}


def test_a_broken_image_is_told_from_a_failed_command(hpcwdl, sif, tmp_path):
    (broken := tmp_path / "broken.sif").write_text("not an image")
    seen = []
    for image in (broken, sif):
        failed = hpcwdl("submit", write_task(tmp_path, image, "exit 255"), "--wait", check=1)
        (error,) = json.loads(failed.stdout)["tasks"].values()
        seen.append((error["errorType"], error["returnCode"]))
    assert seen == [("ContainerError", -1), ("CommandFailed", 255)]


def test_cancelling_ends_the_container_and_frees_its_scratch(hpcwdl, slurm, sif, tmp_path):
    task = write_task(tmp_path, sif, 'echo "$TMPDIR" > where; mv where started; sleep 600')
    hpcwdl("submit", task, "--dir", "run")
    until(lambda: list(tmp_path.glob("run/calls/**/started")), "the command to start")
    tmpdir = next(tmp_path.glob("run/calls/**/started")).read_text().strip()
    assert os.path.isdir(tmpdir)
    hpcwdl("cancel", "run")
    until(lambda: not slurm.jobs(), "the jobs to end")
    assert not os.path.exists(os.path.dirname(tmpdir))


def test_a_later_calls_image_is_pulled_at_submission(hpcwdl, registry, tmp_path):
    (tmp_path / "w.wdl").write_text(
        "version 1.1\nworkflow w { call first  call t after first }\ntask first { command { sleep 300 } }\n"
        f'task t {{ command {{}} runtime {{ container: "{registry.push("later:1")[0]}" }} }}'
    )
    hpcwdl("submit", "w.wdl", *write_site(tmp_path, pull_options=["--no-https"]))
    assert registry.layer_downloads("later") == 1
