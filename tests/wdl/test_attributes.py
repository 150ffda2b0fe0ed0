"""Runtime attributes in the spellings of real pipelines."""

import pytest
from support.wdl_driver import open_plan

from hpcwdl.model import Request
from hpcwdl.units import GIB
from hpcwdl.wdl.attributes import BadAttribute, interpret


@pytest.mark.parametrize(
    ("runtime", "expected"),
    [
        ({"cpu": "2", "memory": "1.5 GB"}, {"cpu": 2, "memory": 1_500_000_000}),
        ({"cpu": 0.25, "memory": "2G"}, {"cpu": 1, "memory": 2 * 10**9}),
        ({"cpus": 3, "memory": "2GiB"}, {"cpu": 3, "memory": 2 * GIB}),
        ({"memory": 1000}, {"memory": 1000}),
        ({"memory_mb": 1024}, {"memory": GIB}),
        ({"time_minutes": 90}, {"time": 5400}),
        ({"runtime_minutes": "90"}, {"time": 5400}),
        ({"time": 2}, {"time": 7200}),
        ({"timeout": "90m"}, {"time": 5400}),
        ({"walltime": "01:30:00"}, {"time": 5400}),
        (
            {"queue": "a", "account": "b", "slurm_constraint": "c"},
            {"partition": "a", "account": "b", "constraint": "c"},
        ),
        ({"slurm_partition": "a", "slurm_partition_gpu": "g", "slurm_account_gpu": "h"}, {"partition": "a"}),
        (
            {
                "gpu": True,
                "partition": "a",
                "slurm_partition_gpu": "g",
                "slurm_account": "b",
                "slurm_account_gpu": "h",
            },
            {"gpus": 1, "partition": "g", "account": "h"},
        ),
        ({"gpu": 2, "gpuType": ""}, {"gpus": 2}),
        ({"gpu": True, "gpuCount": "4", "gpuType": "a100"}, {"gpus": 4, "gpu_type": "a100"}),
        ({"gpuCount": 0, "gpuType": "a100"}, {}),
        ({"gpu": False, "gpuCount": 1}, {}),
        ({"gpus": "1"}, {"gpus": 1}),
        ({"gpus": "0", "acceleratorType": "nvidia-l4"}, {}),
        ({"acceleratorCount": 2, "acceleratorType": "nvidia-l4"}, {"gpus": 2, "gpu_type": "nvidia-l4"}),
        ({"acceleratorType": "nvidia-l4"}, {"gpus": 1, "gpu_type": "nvidia-l4"}),
        ({"acceleratorCount": None, "acceleratorType": "nvidia-l4"}, {}),
        ({"preemptible": 3}, {"preemptible": 3}),
        ({"disks": "local-disk 100 HDD, /mnt/a 2 SSD"}, {"disks": (("", 100 * GIB), ("/mnt/a", 2 * GIB))}),
        ({"disks": ["2", "/mnt/b 1 GB"]}, {"disks": (("", 2 * GIB), ("/mnt/b", 10**9))}),
        (
            {
                "zones": "x y",
                "disk": "9 GB",
                "noAddress": True,
                "disks": "local-disk",
                "cpu": None,
                "queue": "",
            },
            {},
        ),
    ],
)
def test_requests(runtime, expected):
    assert interpret(runtime, {}, {}).request == Request(**expected)


@pytest.mark.parametrize(
    ("runtime", "images"),
    [
        ({"docker": "a"}, (("a",),)),
        ({"container": ["a", "b"]}, (("a", "b"),)),
        ({"docker": "a", "singularity": "/b.sif"}, (("/b.sif", "a"),)),
        ({"docker": "a", "singularity": ""}, (("a",),)),
        ({"container": "*"}, ()),
    ],
)
def test_images(runtime, images):
    assert interpret(runtime, {}, {}).images == images


@pytest.mark.parametrize(
    ("required", "hinted", "count"),
    [(True, 2, 2), (True, "2", 2), (None, 2, 2), (False, 2, 0), (True, 0, 1), (True, "large", 1), (3, 2, 3)],
)
def test_a_count_of_gpus_in_hints(required, hinted, count):
    assert interpret({"gpu": required}, {"gpu": hinted}, {}).request.gpus == count


def test_retries_and_modules():
    needs = interpret({"maxRetries": "2", "modules": "bwa/0.7 samtools/1.16"}, {}, {})
    assert (needs.max_retries, needs.details) == (2, {"modules": ["bwa/0.7", "samtools/1.16"]})


@pytest.mark.parametrize(
    "runtime", [{"cpu": "many"}, {"cpu": -1}, {"time": "soon"}, {"queue": "a\nb"}, {"returnCodes": "x"}]
)
def test_nonsense_is_refused_by_name(runtime):
    with pytest.raises(BadAttribute, match=f"runtime attribute {next(iter(runtime))}"):
        interpret(runtime, {}, {})


def test_hints_of_1_2_carry_what_requirements_cannot(wdl):
    text = """task t {
      command {}
      requirements { cpu: 2 }
      hints { time_minutes: 5  gpu: "any"  slurm: hints { partition: "long", constraint: "avx2" } }
    }"""
    (shard,) = open_plan(wdl.prepare(text, "1.2")).take(9)
    assert shard.request == Request(cpu=2, time=300, partition="long", constraint="avx2")


def test_each_shard_has_its_own_request_or_its_own_problem(wdl):
    text = """task t {
      input { String size }
      String memory = "~{size} GiB"
      command {}
      runtime { memory: memory }
    }"""
    one, bad, two = open_plan(wdl.prepare(text, rows=wdl.write("rows.csv", "size\n1\nx\n2\n"))).take(9)
    assert (one.request.memory, two.request.memory) == (GIB, 2 * GIB)
    assert bad.problem.reason.startswith("main.wdl:6: runtime attribute memory: 'x GiB' is not a size")


def test_a_relative_image_stays_where_the_run_was_submitted(wdl, monkeypatch):
    image = wdl.write("tools.sif", "")
    run = wdl.prepare('task t { command {} runtime { container: ["tools.sif", "ubuntu"] } }')
    monkeypatch.chdir("/")
    assert open_plan(run).take(1)[0].images == ((str(image), "ubuntu"),)
