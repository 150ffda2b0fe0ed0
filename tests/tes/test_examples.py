"""The shipped examples on Slurm in containers, and the task-array proposal's examples on the host."""

import pytest


@pytest.fixture
def examples(lab, slurm, sif):
    lab.use_containers(sif)
    lab.copy_examples("batches")
    return lab


def test_repeat(examples):
    assert examples.succeed("repeat.json") == {"hello.outputs": [[], [], []]}
    assert [examples.stdout("hello", n) for n in range(3)] == [f"I am index {n}\n" for n in range(3)]
    assert examples.arrays() == 1


def test_index_in_the_template(examples):
    outputs = examples.succeed("indexed.json")
    assert outputs == {"square.outputs": [[f"{examples.folder}/results/square-{n}.txt"] for n in range(4)]}
    assert examples.files("results") == {f"square-{n}.txt": f"{n * n + 1}\n" for n in range(4)}


@pytest.mark.parametrize("rows", [[], ["--rows", "drugs.csv"]])
def test_vars(examples, rows):
    examples.succeed("vars.yaml", *rows)
    counts = {"aspirin": 9, "caffeine": 8} | ({"ethanol": 2} if rows else {})
    assert examples.files("results") == {f"{drug}.carbons": f"{drug} {n}\n" for drug, n in counts.items()}


def test_partials(examples):
    examples.succeed("partials.json")
    assert examples.files("results") == {"answer-0.txt": ">aspirin\n", "answer-1.txt": "13\n"}


def test_dsub_table(examples):
    examples.succeed("dsub-task.json", "--rows", "dsub-tasks.tsv")
    titles = {name: text.splitlines()[0] for name, text in examples.files("results").items()}
    assert titles == {"aspirin.labelled": ">painkiller aspirin", "caffeine.labelled": ">stimulant caffeine"}


@pytest.mark.parametrize(
    ("word", "path", "form", "printed"),
    [
        ("$TASK_INDEX", "/path/to/storage", {"repeat": 2}, ["0\n", "1\n"]),
        ("{% TASK_INDEX %}", "/path/to/storage/{% TASK_INDEX %}", {"repeat": 2}, ["0\n", "1\n"]),
        (
            "{% DRUG_NAME %}",
            "/path/to/storage/{% DRUG_NAME %}",
            {"vars": [{"DRUG_NAME": "foo"}, {"DRUG_NAME": "bar"}]},
            ["foo\n", "bar\n"],
        ),
    ],
)
def test_proposal_templates(lab, word, path, form, printed):
    lab.options = []
    lab.succeed({"template": {"executors": [{"cmd": ["echo", word]}], "inputs": [{"path": path}]}, **form})
    assert [lab.stdout("task", n) for n in range(2)] == printed
    assert "inputs[0] has no url" in lab.done.stderr


def test_proposal_partials(lab, slurm):
    lab.options = []
    template = {
        "executors": [{"environ": {"shared": "foo"}}],
        "resources": {"cpus": 10},
        "inputs": [{"path": "/container/path"}, {"path": "/container/path"}],
    }
    inputs = [{"url": str(lab.put(f"input{n}.data", f"{n}\n"))} for n in (1, 2)]
    commands = [["echo", "task1"], ["sh", "-c", "echo $shared $HPCWDL_CPU; cat /container/path/*"]]
    partials = [{"executors": [{"cmd": command}], "inputs": inputs} for command in commands]
    lab.succeed({"template": template, "partials": partials})
    assert lab.stdout("task", 0) == "task1\n"
    shared, cpu, *contents = lab.stdout("task", 1).split()
    assert (shared, int(cpu) >= 10, contents) == ("foo", True, ["1", "2"])
