"""URLs and images reach the shards that need them without the engine ever fetching."""

import json
import os
import random
import signal

import pytest
from support.cluster import until

CONTENT = random.Random(1).randbytes(80_000)
SIZE = """task size {
  input { File f  Int after = 0 }
  command <<< wc -c < ~{f} >>>
  output { Int n = read_int(stdout()) }
  runtime { memory: "300 MiB" }
}"""
LATER = """workflow w {
  input { File db }
  call first { url = "" }
  call size { f = db, after = length([first.said]) }
  output { Int n = size.n }
}"""
FOUND = """workflow w {
  input { String url }
  call first { url }
  call size { f = first.said }
  output { Int n = size.n }
}"""
FIRST = """task first {
  input { String url }
  command <<< >>>
  output { String said = url }
  runtime { memory: "300 MiB" }
}"""


@pytest.fixture
def write(tmp_path):
    def write(*parts, name="w.wdl"):
        (tmp_path / name).write_text("\n".join(["version 1.2"] * name.endswith(".wdl") + list(parts)))
        return name

    return write


def calls(hpcwdl):
    return {
        call["name"]: call
        for call in json.loads(hpcwdl("status", "run", "--json", check=False).stdout)["calls"]
    }


def result(tmp_path, seconds=90):
    files = [tmp_path / "run/outputs.json", tmp_path / "run/error.json"]
    until(lambda: any(map(os.path.exists, files)), "the run to end", seconds)
    return json.loads(next(filter(os.path.exists, files)).read_text())


def has_half(tmp_path):
    return any(path.stat().st_size >= 40_000 for path in tmp_path.glob("run/downloads/.partial/*/*/*"))


def test_others_run_during_a_download_and_a_job_resumes_it_after_ctrl_c(hpcwdl, slurm, web, write, tmp_path):
    web.ranges, gate = True, web.hold("db")
    write(LATER, FIRST, SIZE)
    submit = hpcwdl.popen("submit", "w.wdl", f"db={web.put('db', CONTENT)}", "--dir", "run")
    until(
        lambda: has_half(tmp_path) and (tmp_path / "run/calls/w.first/0/command").exists(), "both to be going"
    )
    submit.send_signal(signal.SIGINT)
    assert "the run goes on" in submit.communicate(timeout=60)[1]
    gate.set()
    assert json.loads(hpcwdl("wait", "run").stdout) == {"w.n": len(CONTENT)}
    assert (web.starts, (tmp_path / "run/calls/hpcwdl-fetch/0").exists()) == ([0, 35_000], True)


def test_a_failed_url_fails_only_its_shards_and_resubmit_tries_again(hpcwdl, web, write):
    urls = [web.put("a", "1"), f"{web.url}/b?sig=s3cret", f"{web.url}/b?sig=s3cret"]
    write(SIZE), write("f", *urls, name="rows.csv")
    assert "script.sbatch" in hpcwdl("submit", "w.wdl", "--rows", "rows.csv", "--dry-run").stdout
    assert not web.sent
    done = hpcwdl("submit", "w.wdl", "--rows", "rows.csv", "--dir", "run", "--wait", check=1)
    failed = {
        key: (task["errorType"], task["reason"]) for key, task in json.loads(done.stdout)["tasks"].items()
    }
    cause = "InputError", f"cannot fetch {web.url}/b: not found (the server answered 404 File not found)"
    assert failed == {"size[1]": cause, "size[2]": cause}
    assert "s3cret" not in done.stdout + done.stderr and len(web.requests) == 2
    web.put("b", "22")
    assert json.loads(hpcwdl("resubmit", "run", "--wait").stdout) == {"size.n": [1, 2, 2]}


def test_a_mistyped_input_is_refused_and_leaves_nothing(hpcwdl, web, write, tmp_path):
    done = hpcwdl(
        "submit", write(SIZE), f"f={web.url}/typo", "--dir", "run", check=2, timing={"URLS_LOOKED_AT": 60}
    )
    assert f"input f: cannot fetch {web.url}/typo: not found" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_ctrl_c_during_a_download_cancels_a_local_run(hpcwdl, web, write, tmp_path):
    web.ranges, gate = True, web.hold("db")
    submit = hpcwdl.popen("submit", write(SIZE), f"f={web.put('db', CONTENT)}", "--dir", "run")
    until(lambda: has_half(tmp_path), "half of the file")
    submit.send_signal(signal.SIGINT)
    assert "the local run was cancelled" in submit.communicate(timeout=60)[1]
    gate.set()
    assert json.loads(hpcwdl("resubmit", "run", "--wait").stdout) == {"size.n": len(CONTENT)}
    assert web.starts == [0, 35_000]


@pytest.mark.slow
def test_expressions_wait_for_the_urls_that_they_read(hpcwdl, web, write):
    listing = web.put("list.txt", "\n".join([web.put("a", "1"), web.put("b", "22")]))
    write(
        """workflow w {
          input { File listing  File ref }
          scatter (url in read_lines(listing)) { call size { f = url, after = ceil(size(url)) } }
          call paths { listed = write_lines([ref]), text = "<~{ref}>" }
          output { Array[Int] n = size.n  String seen = paths.seen }
        }
        task paths {
          input { File listed  String text }
          command <<< cat "$(cat ~{listed})" "$(echo '~{text}' | tr -d '<>')" >>>
          output { String seen = read_string(stdout()) }
        }""",
        SIZE,
    )
    done = hpcwdl(
        "submit", "w.wdl", f"listing={listing}", f"ref={web.put('ref', 'R')}", "--dir", "run", "--wait"
    )
    assert json.loads(done.stdout) == {"w.n": [1, 2], "w.seen": "RR"}
    assert sorted(web.requests) == ["/a", "/b", "/list.txt", "/ref"]
    assert "hpcwdl-fetch" not in done.stderr


@pytest.mark.slow
def test_submit_fetches_a_later_calls_url_and_a_pulled_one_is_not_fetched_again(
    hpcwdl, slurm, web, write, tmp_path
):
    web.headers["ETag"] = '"1"'
    url = web.put("db", "12345")
    write(LATER.replace("File db", f'File db = "{url}"'), FIRST, SIZE)
    assert hpcwdl("pull", "w.wdl").stdout.startswith(f"{url}\t")
    hpcwdl("submit", "w.wdl", "--dir", "run")
    (web.folder / "db").unlink()
    assert (result(tmp_path), web.requests) == ({"w.n": 5}, ["/db"])
    assert "hpcwdl-fetch" not in calls(hpcwdl)


@pytest.mark.slow
def test_a_run_finishes_alone_after_submit_and_its_fetcher_are_killed(hpcwdl, slurm, web, write, tmp_path):
    web.ranges, gate = True, web.hold("db")
    arguments = write(SIZE), f"f={web.put('db', CONTENT)}", "--dir", "run"
    submit = hpcwdl.popen("submit", *arguments, start_new_session=True)
    until(lambda: has_half(tmp_path) and (tmp_path / "run/state/sleeper.json").exists(), "half of the file")
    os.killpg(submit.pid, signal.SIGKILL)
    gate.set()
    assert (result(tmp_path, 300), web.starts) == ({"size.n": len(CONTENT)}, [0, 35_000])


@pytest.mark.slow
def test_a_url_that_a_shard_names_is_a_job_that_outlives_its_time_limit(hpcwdl, slurm, web, write, tmp_path):
    web.ranges, gate = True, web.hold("db")
    write(FOUND, FIRST, SIZE), write("[transfers]", 'time = "1m"', name="site.toml")
    hpcwdl("submit", "w.wdl", f"url={web.put('db', CONTENT)}", "--site", "site.toml", "--dir", "run")
    until(lambda: has_half(tmp_path), "half of the file")
    until(lambda: "Fetching db: 39.1 KiB of 78.1 KiB" in hpcwdl("status", "run").stdout, "its progress")
    until(lambda: len(web.starts) > 1, "a second try", 240)
    gate.set()
    assert (result(tmp_path), web.starts) == ({"w.n": len(CONTENT)}, [0, 35_000])
    assert calls(hpcwdl)["hpcwdl-fetch"]["retries"] == 1


@pytest.mark.slow
def test_a_site_can_send_a_batchs_urls_to_nodes(hpcwdl, slurm, web, write, tmp_path):
    task = {
        "inputs": [{"url": web.url + "/{% name %}", "path": "/in/f"}],
        "executors": [{"command": ["cat", "/in/f"]}],
    }
    write(json.dumps({"name": "t", **task}), name="t.json"), write("name", "a", "b", name="rows.csv")
    write("[transfers]", "on_nodes = true", name="site.toml"), web.put("a", "1")
    hpcwdl("submit", "t.json", "--rows", "rows.csv", "--site", "site.toml", "--dir", "run")
    assert {key: task["errorType"] for key, task in result(tmp_path)["tasks"].items()} == {
        "t[1]": "InputError"
    }
    assert not list(tmp_path.glob("run/state/transfers/host-*"))
    web.put("b", "2")
    hpcwdl("resubmit", "run", "--wait")
    assert calls(hpcwdl)["hpcwdl-fetch"]["succeeded"] == 2
    for command in (["report", "run", "-o", "report.html"], ["clean", "run"], ["resubmit", "run"]):
        hpcwdl(*command)


@pytest.mark.slow
def test_cancel_ends_a_download_and_a_transfer_job_with_nowhere_to_run_says_so(
    hpcwdl, slurm, web, write, tmp_path
):
    web.hold("db")
    submit = hpcwdl.popen("submit", write(SIZE), f"f={web.put('db', CONTENT)}", "--dir", "run")
    until(lambda: has_half(tmp_path), "half of the file")
    hpcwdl("cancel", "run")
    submit.communicate(timeout=60)
    write("[transfers]", "on_nodes = true", 'partition = "none"', name="site.toml")
    done = hpcwdl("resubmit", "run", "--site", "site.toml", "--wait", check=1)
    assert "there is no partition 'none'" in json.loads(done.stdout)["tasks"]["size"]["reason"]


@pytest.mark.slow
def test_an_image_is_pulled_by_a_job_where_only_nodes_have_apptainer(
    hpcwdl, slurm, registry, apptainer, write, tmp_path
):
    name, _ = registry.push("on-nodes:1", env=["TOOL=2.0"])
    write("task t { command <<< echo $TOOL >>> output { String s = read_string(stdout()) }")
    write((tmp_path / "w.wdl").read_text().partition("\n")[2], f'runtime {{ container: "{name}" }} }}')
    folder = os.path.dirname(apptainer)
    setup = f"setup = '[ -z \"$SLURM_JOB_ID\" ] || PATH={folder}:$PATH'"
    write("[containers]", 'pull_options = ["--no-https"]', "[node]", setup, name="site.toml")
    path = [each for each in hpcwdl.env["PATH"].split(":") if not os.path.exists(f"{each}/apptainer")]
    done = hpcwdl(
        "submit", "w.wdl", "--site", "site.toml", "--dir", "run", "--wait", env={"PATH": ":".join(path)}
    )
    assert (json.loads(done.stdout), calls(hpcwdl)["hpcwdl-fetch"]["succeeded"]) == ({"t.s": "2.0"}, 1)


@pytest.mark.slow
def test_a_url_that_an_earlier_call_makes_is_asked_for_again(hpcwdl, slurm, web, write, tmp_path):
    making = FIRST.replace("<<< >>>", f"<<< until test -e {tmp_path}/go; do sleep 0.1; done >>>")
    write(LATER.replace("File db", f'File db = "{web.url}/db"  File slow'), making, SIZE), web.hold("slow")
    arguments = f"slow={web.put('slow', CONTENT)}", "--dir", "run", "--publish", "out", "--wait"
    submit = hpcwdl.popen("submit", "w.wdl", *arguments)
    assert any("404" in line for line in submit.stderr)
    web.put("db", "123"), write(name="go")
    assert result(tmp_path) == {"w.n": 3}
    submit.communicate(timeout=60)
