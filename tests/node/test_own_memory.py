import json
import subprocess
import sys


def test_what_can_be_dropped_is_given_back_and_what_cannot_ends_the_element():
    # In a process of its own, since this one may give back what earlier tests left.
    script = """
from hpcwdl.node.memory import OwnMemory
cache, kept, MIB = [], [], 1 << 20
memory = OwnMemory(500 * MIB, cache.clear)
print(memory.has_grown())
cache.append(b"x" * 60 * MIB)
print(memory.has_grown(), len(cache))
kept.append(b"x" * 60 * MIB)
print(memory.has_grown())"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\nFalse 0\nTrue\n"


def test_earlier_shards_inputs_do_not_count_against_a_later_one(hpcwdl, slurm, tmp_path):
    for number in range(6):
        (tmp_path / f"ids{number}").write_text("".join(f"chr{number}:{n}:A:G\n" for n in range(200_000)))
    (tmp_path / "w.wdl").write_text("""version 1.1
    task t {
      input { Array[String] ids }
      command <<< echo $PPID $(awk '/VmRSS/ { print $2 }' /proc/$PPID/status) >>>
      runtime { memory: "500 MiB" }
      output { String seen = read_string(stdout())  Int n = length(ids) }
    }
    workflow w {
      input { Array[File] lists }
      scatter (list in lists) { call t { input: ids = read_lines(list) } }
      output { Array[String] seen = t.seen }
    }""")
    lists = ";".join(f"ids{number}" for number in range(6))
    done = hpcwdl("submit", "w.wdl", f"lists={lists}", "--max-parallel", 1, "--wait")
    elements, sizes = zip(*map(str.split, json.loads(done.stdout)["w.seen"]), strict=True)
    assert len(set(elements)) < 6
    assert max(map(int, sizes)) - min(map(int, sizes)) < 20 * 1024
