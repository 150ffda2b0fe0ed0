import json
from pathlib import Path

from support.terminal import Terminal


def test_a_shard_runs_again_without_touching_the_run(hpcwdl, failed, tmp_path, snapshot):
    held = snapshot(tmp_path / "run")
    again = hpcwdl("debug", "run", "--dir", "first", check=1, env={"FLAVOUR": "of this shell"})
    assert "s3.fq is truncated (as submitted)" in again.stderr
    assert "wf.align[3] failed with CommandFailed: exited with code 42" in again.stderr
    assert "\x1b" not in again.stderr

    (tmp_path / "cure").touch()
    outputs = json.loads(hpcwdl("debug", "run", "4", env={"TMPDIR": tmp_path}).stdout)
    assert Path(outputs["bam"]).read_text() == "4\n"
    assert json.loads(hpcwdl("debug", "run", "align[1]", "--dir", "third").stdout)["number"] == 1
    assert "not an empty folder" in hpcwdl("debug", "run", "--dir", "first", check=2).stderr
    assert "lies in the run's folder" in hpcwdl("debug", "run", "--dir", "run/x", check=2).stderr
    assert "has not queued" in hpcwdl("debug", "run", "9", check=2).stderr
    assert snapshot(tmp_path / "run") == held


def test_a_trial_delivers_nothing(hpcwdl, tmp_path):
    target = tmp_path / "delivered.txt"
    task = {
        "executors": [{"command": ["echo", "made"], "stdout": "/out/a.txt"}],
        "outputs": [{"path": "/out/a.txt", "url": str(target)}],
    }
    (tmp_path / "task.json").write_text(json.dumps({"template": task, "repeat": 1}))
    hpcwdl("submit", "task.json", "--dir", "run", "--wait")
    hpcwdl("outputs", "run", "--to", "out")
    hpcwdl("clean", "run")
    assert target.read_text() == (tmp_path / "out/outputs/delivered.txt").read_text() == "made\n"
    target.unlink()
    (made,) = json.loads(hpcwdl("debug", "run", "0", "--dir", "trial").stdout)["outputs"]
    assert Path(made).read_text() == "made\n"
    assert not target.exists()


def test_the_shell_is_in_the_container_and_outlives_ctrl_c(hpcwdl, one_task, tmp_path, sif, apptainer):
    (tmp_path / "in.txt").write_text("the input\n")
    (tmp_path / "site.toml").write_text('[containers]\noptions = ["--userns"]\n')
    hpcwdl.env["HPCWDL_SITE"] = tmp_path / "site.toml"
    hpcwdl.env["PATH"] += f":{Path(apptainer).parent}"
    file = one_task("cat ~{f}; exit 3", f'input {{ File f }} requirements {{ container: "{sif}" }}')
    hpcwdl("submit", file, "f=in.txt", "--dir", "run", "--wait", check=1)
    terminal = Terminal(hpcwdl, "debug", "run", "--shell", "--dir", "trial")
    terminal.expect("(debug) work")
    terminal.type("sh -c 'echo nap$((1 + 1)); exec sleep 300'\n")
    terminal.expect("nap2")
    terminal.type("\x03")
    terminal.expect("^C")
    terminal.type("bash ../command; echo code $?; cat /opt/of-the-image; exit 9\n")
    status, screen = terminal.finish()
    assert status == 0
    assert "the input\r\ncode 3\r\nimage" in screen


def test_one_shell_opens_where_the_executor_failed(hpcwdl, tmp_path):
    executors = [{"command": ["touch", f"{tmp_path}/first"]}, {"command": ["false"]}, {"command": ["true"]}]
    (tmp_path / "task.json").write_text(json.dumps({"executors": executors}))
    hpcwdl("submit", "task.json", "--dir", "run", "--wait", check=1)
    (tmp_path / "first").unlink()
    said = hpcwdl("debug", "run", "--shell", "--dir", "trial").stderr
    assert said.count("This shell is") == 1 and "would be:\n  false" in said
    assert (tmp_path / "first").exists()
