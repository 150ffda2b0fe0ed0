"""One shard on the node: the `wdl` object, the command and the outputs."""

import json
import os
from pathlib import Path

import pytest
from support.wdl_driver import drive

from hpcwdl.errors import ErrorType
from hpcwdl.model import Allocation, Image

GRANTED = Allocation(4, 8 << 30, "scontrol", ("0", "1"), 1_900_000_000, "c1", "gpu")


@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])
def test_the_wdl_object(wdl, version):
    text = """task t {
      input { Int threads = wdl.runtime.cpu - 1 }
      meta { author: { name: "A" } }
      parameter_meta { threads: "how many" }
      command <<< echo ~{threads} ~{default="none" wdl.runtime.returnCode} ~{wdl.hints.slurm.node}; exit 3 >>>
      runtime { cpu: 3  disks: "/data 1 GiB"  returnCodes: 3  flavour: "mild" }
      output {
        String said = read_string(stdout())
        Object runtime_facts = read_json(write_json(wdl.runtime))
        String? absent = wdl.hints.dx.instance_type
        String flavour = select_first([wdl.hints.flavour])
        Int fallback = select_first([wdl.hints.absent, 7])
        String? source = wdl.hints.slurm.allocation_source
        Array[String] about = [wdl.meta.author.name, wdl.parameter_meta.threads]
        Object meta_section = wdl.meta
      }
    }"""
    image = Image("docker://ubuntu:22.04", "/images/ubuntu.sif")
    assert drive(wdl.prepare(text, version), allocation=GRANTED, images=[image], number=2).outputs == {
        "t.said": "3 none c1",
        "t.runtime_facts": {
            "container": "docker://ubuntu:22.04",
            "cpu": 4,
            "memory": 8 << 30,
            "disks": {"/data": 2.0**30},
            "gpu": 2,
            "retries": 2,
            "returnCode": 3,
        },
        "t.absent": None,
        "t.flavour": "mild",
        "t.fallback": 7,
        "t.source": "scontrol",
        "t.about": ["A", "how many"],
        "t.meta_section": {"author": {"name": "A"}},
    }


def test_task_and_hints_and_env_of_1_2(wdl):
    text = """task t {
      input { env String word = "it's $HOME" }
      String environment = task.name
      command <<< echo "$word" ~{environment} >>>
      hints { dx: hints { instance_type: "big" }  inputs: input { a.b: hints { local: true } } }
      output {
        String said = read_string(stdout())
        Object facts = object { cpu: task.cpu, gpu: task.gpu, end: task.end_time, code: task.return_code }
        String? image = task.container
        String? kind = wdl.hints.dx.instance_type
        Boolean? local = wdl.hints.inputs.a.b.local
      }
    }"""
    assert drive(wdl.prepare(text, "1.2"), allocation=GRANTED).outputs == {
        "t.said": "it's $HOME t",
        "t.facts": {"cpu": 4.0, "gpu": ["0", "1"], "end": 1_900_000_000, "code": 0},
        "t.image": None,
        "t.kind": "big",
        "t.local": True,
    }


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("wdl.runtime.cpu", "the runtime section may not use `wdl` (cpu)"),
        ("twice", "the runtime section may not use `wdl` (cpu through twice)"),
        ("task.cpu", "the runtime section may not use `task` (cpu)"),
        ("wdl.runtime.cpus", "wdl.runtime has no member cpus; did you mean 'cpu'?"),
    ],
)
def test_the_runtime_section_cannot_know_the_allocation(wdl, value, message):
    text = (
        f"task t {{\nInt n = wdl.runtime.cpu\nInt twice = n * 2\ncommand {{}}\nruntime {{ cpu: {value} }} }}"
    )
    refusal = wdl.refusal(text, "1.2")
    assert refusal.startswith("main.wdl:6:") and message in refusal


@pytest.mark.parametrize(
    ("command", "runtime", "output", "error_type", "reason"),
    [
        ("exit 42", "", "", ErrorType.COMMAND_FAILED, "exited with code 42"),
        (
            "true",
            "returnCodes: [1, 2]",
            "",
            ErrorType.COMMAND_FAILED,
            "code 0, but its return codes are 1, 2",
        ),
        ("echo x >&2", "failOnStderr: true", "", ErrorType.COMMAND_FAILED, "failOnStderr"),
        (
            "exit 9",
            "continueOnReturnCode: true",
            'File f = "a"',
            ErrorType.OUTPUT,
            "output f: the command did not make /",
        ),
        ("", "", 'Int n = read_int("n.txt")', ErrorType.OUTPUT, "/work/n.txt"),
        ("echo x", "", "Int n = read_int(stdout())", ErrorType.EVALUATION, "main.wdl:3: output n: read_int("),
        (r"touch $'\xe9'", "", 'Array[File] all = glob("*")', ErrorType.EVALUATION, "is not UTF-8"),
        ("~{1 / 0}", "", "", ErrorType.EVALUATION, "main.wdl:2: command: division by zero"),
    ],
)
def test_failures(wdl, command, runtime, output, error_type, reason):
    text = f"task t {{ command <<< {command} >>> runtime {{ {runtime} }}\noutput {{ {output} }} }}"
    failure = wdl.run(text).failures["t"]
    assert failure.error_type == error_type
    assert reason in failure.reason


def test_output_files(wdl):
    text = """task t {
      File planned = "b.txt"
      command <<<
        echo b > ~{planned}; echo a > a.txt; mkdir folder.txt
        echo scratch > "$TMPDIR/kept"; ln -s "$TMPDIR/kept" link; echo "$TMPDIR/kept"
      >>>
      output {
        File made = planned
        Array[File] texts = glob("*.txt")
        Array[File?] some = ["a.txt", "absent"]
        Array[File] from_scratch = [read_string(stdout()), "link"]
      }
    }"""
    wdl.write("b.txt", "the user's own")
    attempt = wdl.run(text).attempts["t"]
    a, b = (f"{attempt.folder.work}/{name}.txt" for name in "ab")
    kept = attempt.outputs.pop("from_scratch")
    assert attempt.outputs == {"made": b, "texts": [a, b], "some": [a, None]}
    assert [Path(path).read_text() for path in kept] == ["scratch\n"] * 2
    assert set(attempt.output_paths) == {a, b, *kept}
    assert Path("b.txt").read_text() == "the user's own"


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.x", ["B.x", "a.x", "c d.x", "é.x"]),
        ("*.{y,x}", ["it's.y", "B.x", "a.x", "c d.x", "é.x"]),
        ("{a,a,absent}.x", ["a.x"]),
        ("[^a].x", ["B.x", "é.x"]),
        ("[[:upper:]]*", ["B.x"]),
        ("c d*", ["c d.x"]),
        ("it's*", ["it's.y"]),
        ("$(echo a).x", []),
        ("", []),
    ],
)
def test_glob_is_that_of_bash_without_folders(wdl, pattern, names):
    text = """
        task t {
          input { String pattern }
          command <<< touch a.x B.x é.x .hidden.x "c d.x" "it's.y"; mkdir folder.x; ln -s gone link.x >>>
          output { Array[File] found = glob(pattern) }
        }"""
    assert list(map(os.path.basename, wdl.outputs(text, inputs={"pattern": pattern})["found"])) == names


def test_a_missing_hint_is_none_by_index_too(wdl):
    text = 'task t { command {} output { String? h = wdl.hints["absent"]  String? g = wdl.hints.a["b"] } }'
    assert wdl.outputs(text) == {"h": None, "g": None}


def test_a_tiny_shard_takes_six_inodes(wdl):
    folder = Path(wdl.run('task t { command { touch x } output { File x = "x" } }').attempts["t"].folder.path)
    assert sorted(path.name for path in folder.rglob("*")) == ["command", "stderr", "stdout", "work", "x"]


def test_an_input_that_has_gone_is_an_input_error(wdl):
    file = wdl.write("reads.fq", "")
    run = wdl.prepare("task t { input { Array[File] reads } command {} }", inputs={"reads": [str(file)]})
    file.unlink()
    failure = drive(run).failures["t"]
    assert failure.error_type is ErrorType.INPUT
    assert failure.reason.startswith(f"input reads: {file}: No such file or directory")


def test_the_allocation_on_slurm(hpcwdl, slurm, tmp_path):
    (tmp_path / "t.wdl").write_text("""version 1.2
    task t {
      input { String queue  Int cpu  Int gpus = 0 }
      command {}
      runtime { cpu: cpu  memory: "300 MiB"  gpu: gpus  queue: queue }
      output {
        String seen = "~{wdl.runtime.cpu} ~{wdl.runtime.gpu} ~{length(task.gpu)} ~{wdl.hints.slurm.partition}"
      }
    }""")
    (tmp_path / "rows.csv").write_text("queue,cpu,gpus\nsmt,3,\nwhole,1,\ngpu,2,2\n")
    outputs = json.loads(hpcwdl("submit", "t.wdl", "--rows", "rows.csv", "--wait").stdout)
    assert outputs == {"t.seen": ["4 0 0 smt", "16 0 0 whole", "2 2 2 gpu"]}


def test_outputs_that_only_the_container_has(hpcwdl, sif, tmp_path):
    (tmp_path / "t.wdl").write_text(f"""version 1.1
    task t {{
      command <<< echo scratch > /tmp/made; ln -s /tmp/made link; exit 3 >>>
      runtime {{ container: "{sif}"  returnCodes: 3 }}
      output {{
        Array[File] files = ["/tmp/made", "link"]
        File? absent = "/opt/absent"
        String? image = wdl.runtime.container
      }}
    }}""")
    outputs = json.loads(hpcwdl("submit", "t.wdl", "--wait").stdout)
    assert [Path(path).read_text() for path in outputs["t.files"]] == ["scratch\n"] * 2
    assert (outputs["t.absent"], outputs["t.image"]) == (None, f"file://{sif}")


def test_disks_are_mounted_in_a_container(hpcwdl, sif, tmp_path):
    (tmp_path / "in.txt").write_text("hello")
    (tmp_path / "t.wdl").write_text(f"""version 1.1
        task t {{
          input {{ File given }}
          command <<< cp ~{{given}} /mnt/out/a.txt && ln -s /mnt/out/a.txt link >>>
          runtime {{ container: "{sif}"  disks: ["2", "/mnt/out 1 GiB", "{tmp_path} 1 GiB"] }}
          output {{
            Array[File] files = flatten([["/mnt/out/a.txt", "link"], glob("/mnt/out/*.txt")])
            Float size = wdl.runtime.disks["/mnt/out"]
          }}
        }}""")
    hpcwdl("submit", "t.wdl", "given=in.txt", "--dir", "run[1]", "--wait", "--executor", "local")
    outputs = json.loads((tmp_path / "run[1]/outputs.json").read_text())
    assert [Path(file).read_text() for file in outputs["t.files"]] == ["hello"] * 3
    assert outputs["t.size"] == 2**30
