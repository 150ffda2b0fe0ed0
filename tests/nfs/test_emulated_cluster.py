"""Real NFS, real cgroups, several hosts and ordinary users. See support/nfs/cluster.py."""

import json
import time

import pytest
from support.batches import job
from support.nfs.cluster import NODES, PATIENCE, NfsCluster, checked
from support.nfs.requests import FAN

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3 * PATIENCE)]

# A shell variable that doubles, so that the process which the kernel kills is not the whole command.
HOG = "(x=$(printf %01000000d 0); while :; do x=$x$x; sleep 1; done) | cat"


@pytest.fixture(scope="module")
def _booted():
    with NfsCluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(_booted):
    yield _booted
    _booted.clear()


@pytest.mark.parametrize(("version", "seed"), [("3", 5), ("4.2", 6)])
def test_our_processes_are_killed_at_random_points_and_the_server_pauses(cluster, version, seed):
    ada = cluster.login(version=version, whole_seconds=True)
    assert ada("touch now; date -r now +%N").stdout == "000000000\n"
    running = ada.start("MOST_STRIKES=5 " + ada.python("-m", "support.nfs.under_faults", seed, 4))
    ada.await_file("run.trace")
    with cluster.server_paused():
        blocked = ada.start("mkdir during-the-pause")
        time.sleep(60)
        assert not (blocked.done() or running.done())
    checked(blocked)
    checked(running)


def test_a_memory_kill_is_named_even_after_exit_code_0_and_is_retried_with_more(cluster):
    ada = cluster.login()
    ada.write(
        "t.wdl",
        """version 1.1
        task t {
          command <<< dd if=/dev/zero bs=280M count=1 | wc -c >>>
          runtime { memory: "256 MiB"  maxRetries: 1 }
          output { Array[Int] figures = [read_int(stdout()), wdl.runtime.memory] }
        }""",
    )
    outputs = json.loads(ada("hpcwdl submit t.wdl --dir run --wait").stdout)
    assert outputs == {"t.figures": [280 << 20, 512 << 20]}
    first = json.loads(ada.read("run/calls/t/0/error.json"))
    assert (first["errorType"], first["returnCode"]) == ("OutOfMemory", 0)


def test_of_two_shards_side_by_side_the_one_over_its_share_is_blamed(cluster):
    ada = cluster.login()
    ada.write(
        "w.wdl",
        f"""version 1.1
        workflow w {{ scatter (i in [0, 1]) {{ call t {{ input: i }} }} }}
        task t {{
          input {{ Int i }}
          command <<<
            echo "$SLURM_JOB_ID" >> ~/started
            until [ "$(wc -l < ~/started)" -ge 2 ]; do sleep 1; done
            if [ ~{{i}} = 0 ]; then {HOG}; touch ~/killed; else until [ -e ~/killed ]; do sleep 1; done; fi
          >>>
          runtime {{ memory: "200 MiB"  partition: "whole" }}
        }}""",
    )
    failures = json.loads(ada("hpcwdl submit w.wdl --dir run --wait", check=1).stdout)["tasks"]
    assert {key: entry["errorType"] for key, entry in failures.items()} == {"w.t[0]": "OutOfMemory"}
    first, second, *_ = ada.read("started").split()
    assert first == second, "they did not share a job"
    assert "1/2 done" in ada("hpcwdl status run", check=None).stdout


def test_a_container_task_of_an_ordinary_user(cluster, sif):
    ada = cluster.login()
    ada.write("tools.sif", sif.read_bytes())
    ada.write("names.txt", "b\na\n")
    ada.write(
        "w.wdl",
        f"""version 1.1
        workflow w {{
          input {{ File names }}
          scatter (i in [0, 1]) {{ call t {{ input: names, i }} }}
          output {{ Array[Array[String]] said = t.said }}
        }}
        task t {{
          input {{ File names  Int i }}
          command <<< mv ~{{names}} n; {{ id -u; cat /etc/of-the-image; sort n; echo ~{{i}}; }} > out >>>
          runtime {{ container: "{ada.home}/tools.sif" }}
          output {{ Array[String] said = read_lines("out") }}
        }}""",
    )
    outputs = json.loads(ada("hpcwdl submit w.wdl names=names.txt --dir run --max-parallel 1 --wait").stdout)
    assert outputs == {"w.said": [["5001", "image", "a", "b", i] for i in "01"]}
    assert ada.read("names.txt") == "b\na\n"


def test_an_unattended_workflow_ends_and_a_colleague_can_only_look_at_it(cluster):
    ada, bob = cluster.login("ada"), cluster.login("bob")
    ada.write("w.wdl", FAN.replace("** 2)) > part.txt", "** 2)) | tee part.txt"))
    ada("hpcwdl submit w.wdl n=4 --dir run")
    ada.await_file("run/outputs.json", "run/error.json")
    assert json.loads(ada.read("run/outputs.json")) == {"fan.sum": 14}
    assert any(f" {node} " in ada.read("run/engine.log").splitlines()[-1] for node in NODES)

    cluster.await_idle()
    listing = "find run -printf '%p %s %T@\\n' | sort"
    before, run = ada(listing).stdout, ada.home / "run"
    assert json.loads(bob(f"hpcwdl outputs {run}").stdout) == {"fan.sum": 14}
    assert json.loads(bob(f"hpcwdl status {run} --json").stdout)["state"] == "succeeded"
    assert "9" in bob(f"hpcwdl logs {run} 'fan.square[3]'").stdout
    assert "Traceback" not in bob(f"hpcwdl resubmit {run}", check=2).stderr
    assert ada(listing).stdout == before


@pytest.mark.parametrize("kind", ["tes", "tibanna"])
def test_deliveries_show_on_the_login_node_when_wait_returns(cluster, kind):
    """Its client has looked too early, and would remember the answers for an hour."""
    ada = cluster.login(long_caches=True)
    ada.write("site.toml", '[buckets]\nmy-results = "results"\nmy-logs = "logs"\n')
    command = "mkdir -p /data1/out; echo new > /data1/out/a; echo new > /data1/out/b"
    if kind == "tes":
        targets = {"/data1/out/a": "results/made/a", "/data1/out/b": "results/replaced"}
        outputs = [{"path": path, "url": url} for path, url in targets.items()]
        document = {"executors": [{"command": ["sh", "-c", command]}], "outputs": outputs}
    else:
        targets = {"file:///data1/out/a": "made/a", "file:///data1/out/b": "replaced"}
        document = job(command, top={"jobid": "one"}, output_target=targets)
    ada.write("task.json", json.dumps(document))
    ada("mkdir results logs; echo old > results/replaced; ln results/replaced kept")
    stale = "test ! -e results/made -a ! -e logs/one.success; grep old results/replaced"
    ada(f"hpcwdl submit task.json --dir run --site site.toml --no-container; {stale}")
    ada.await_file("run/outputs.json", "run/error.json")
    ada(stale)
    assert ada("hpcwdl wait run >&2; cat results/made/a results/replaced").stdout == "new\nnew\n"
    if kind == "tibanna":
        ada("test -e logs/one.success")


def test_requests_are_counted_by_kind(cluster):
    ada = cluster.login()
    each = cluster.requests_per_shard(lambda n: ada(f"mkdir {n}; cd {n}; mkdir $(seq {n})", "n1"), (10, 110))
    assert each["CREATE"] == 1
    assert each["total"] == pytest.approx(1, abs=0.3)  # the first size also fills the caches
