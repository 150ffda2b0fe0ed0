"""The benchmark's workflows. Each adds up squares, so that a wrong result shows."""

WORKFLOW = """version 1.0
import "tasks.wdl" as tasks
import "inner.wdl" as inner
workflow w {{
  input {{
    Int n
    String image
  }}
{body}
  output {{ Int sum = last.sum }}
}}
"""
INNER = """version 1.0
import "tasks.wdl" as tasks
workflow pair {
  input { Int i  String image }
  call tasks.square { input: i = i, image = image }
  call tasks.copy { input: part = square.part, image = image }
  output { File part = copy.copied }
}
"""


def _call(task, inputs):
    return f"call tasks.{task} {{ input: {inputs}, image = image }}\n"


def _scatter(body, parts="square.part", before=""):
    return f"{before}\nscatter (i in range(n)) {{\n{body}}}\n" + _call("total as last", f"parts = {parts}")


def _chain():
    names = ["a", "b", "c", "d", "e", "last"]
    parts = ["", *(f"{name}.part" for name in names)]
    return "".join(
        _call(f"total as {name}", f"parts = [{parts[i]}], plus = 1") for i, name in enumerate(names)
    )


BODIES = {
    "fan": _scatter(_call("square", "i = i")),
    "slow": _scatter(_call("square", "i = i, seconds = 30")),
    "chain": _chain(),
    "pairs": _scatter(_call("square", "i = i") + _call("copy", "part = square.part"), "copy.copied"),
    "nested": "scatter (j in range(n / 100)) { scatter (k in range(100)) {\n"
    + _call("square", "i = 100 * j + k")
    + "} }\n"
    + _call("total as last", "parts = flatten(square.part)"),
    "subworkflows": _scatter("call inner.pair { input: i = i, image = image }\n", "pair.part"),
    "conditionals": _scatter(
        f"if (i % 2 == 0) {{ {_call('square as even', 'i = i')} }}\n"
        f"if (i % 2 == 1) {{ {_call('square as odd', 'i = i')} }}\n"
        "File part = select_first([even.part, odd.part])\n",
        "part",
    ),
    "indexing": _scatter(_call("square", "i = numbers[i]"), before="Array[Int] numbers = range(n)"),
    "shared-array": _scatter(
        _call("square", "i = i, unused = names"), before='Array[String] names = prefix("name-", range(n))'
    ),
    "mixed": _scatter(_call("square", "i = i, mebibytes = 512 + 128 * (i % 4)")),
}


def expected_sum(workload, n):
    return 6 if workload == "chain" else sum(i * i for i in range(n))


def by_hand(workload, n, launcher):
    """The same work as a plain sbatch array and dependent jobs: shell text that prints the sum."""
    if workload == "chain":
        steps = [("", "echo 1 > sum")] + [("", "echo $(($(< sum) + 1)) > next; mv next sum")] * 5
    else:
        pause = "sleep 30; " * (workload == "slow")
        square = f"{pause}i=$SLURM_ARRAY_TASK_ID; echo $((i * i)) > part.$i"
        total = "s=0; for part in part.*; do read -r v < $part; s=$((s + v)); done; echo $s > sum"
        steps = [(f"--array=0-{n - 1}", square), ("", total)]
    steps[-1] = (steps[-1][0], steps[-1][1] + "; mv sum result")
    lines = []
    for number, (options, text) in enumerate(steps):
        lines += [
            f"echo '{text}' > step{number}",
            f"job=$(sbatch --parsable --mem=512 --output=/dev/null {options} "
            f"${{job:+--dependency=afterok:$job}} --wrap '{launcher} bash step{number}')",
        ]
    lines += ["until [ -e result ] || [ $SECONDS -gt 3600 ]; do sleep 0.1; done", 'echo "sum: $(< result)"']
    return "\n".join(lines)


def with_xargs(n):
    """The commands of `fan` on this machine's cores, with no scheduler and no record of what ran."""
    square = "bash -c 'echo $(($0 * $0)) > part.$0'"
    total = 's=0; for part in part.*; do read -r v < $part; s=$((s + v)); done; echo "sum: $s"'
    return f"seq 0 {n - 1} | xargs -n 1 -P $(getconf _NPROCESSORS_ONLN) {square}; {total}"
