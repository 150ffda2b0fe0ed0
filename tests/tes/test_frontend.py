"""Reading, checking and unfolding batches, without running them."""

import json
import os
import tracemalloc
from itertools import combinations
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.attempt import Attempt
from hpcwdl.errors import BadInput
from hpcwdl.frontend import Submission
from hpcwdl.model import Request, Shard
from hpcwdl.site.settings import Site
from hpcwdl.staging.effects import Effects
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.tes import destinations, frontend
from hpcwdl.tes.staging import StagedPaths
from hpcwdl.tes.task import TesOutput, TesTask
from hpcwdl.tes.template import merge, read_batch, substitute, task_of

TRUE = {"executors": [{"command": ["true"]}]}


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def prepare(document, table=None, **options):
        Path("batch").write_text(document if isinstance(document, str) else json.dumps(document))
        if table:
            Path("rows.csv").write_bytes(table.encode())
            options["rows"] = Path("rows.csv")
        run = RunFolder(str(tmp_path / "run"))
        frontend.prepare(Submission([Path("batch")], **options), run, Site(buckets={"b": "/b"}), print)
        return run

    return prepare


def tasks(run):
    shards = frontend.open_plan(run, Site(), None).take(100)
    return [task_of(read_batch(run), index, shard.inputs) for index, shard in enumerate(shards)]


def delivering(*urls, **fields):
    return TRUE | {"outputs": [{"path": f"/o/{n}", "url": url, **fields} for n, url in enumerate(urls)]}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"executors": []}, "executors: is missing"),
        ({"executors": [{"command": "ls -l"}]}, "executors[0].command: must be a list"),
        (
            {"template": {"executors": [{"comand": []}]}},
            "template.executors[0].comand: is not a field of a TES task; did you mean 'command'",
        ),
        ({"executors": [{"cmd": ["a"], "command": ["b"]}]}, "repeats command"),
        (TRUE | {"volumes": ["/a/../.."]}, "volumes[0]: '/a/../..' may not contain '..'"),
        (
            TRUE | {"inputs": [{"path": "in", "content": "x"}]},
            "inputs[0].path: 'in' must be an absolute path",
        ),
        (TRUE | {"inputs": [{"path": "/in", "url": "/no/such"}]}, "inputs[0].url: /no/such does not exist"),
        (TRUE | {"inputs": [{"path": "/in", "url": "/etc", "type": "FILE"}]}, "/etc is not a file"),
        (TRUE | {"inputs": [{"path": "/in", "url": "ftp://c/k"}]}, "cannot be used here"),
        (TRUE | {"outputs": [{"path": "/o/*", "url": "/x"}]}, "outputs[0].path_prefix: is needed"),
        (TRUE | {"resources": {"cpus": -1}}, "resources.cpu_cores: '-1' must be a number"),
        (
            TRUE | {"resources": {"backend_parameters": {"time": "soon"}}},
            "backend_parameters.time: 'soon' is not a duration",
        ),
        (
            TRUE | {"resources": {"backend_parameters": {"qoss": "x"}, "backend_parameters_strict": True}},
            "did you mean 'qos'",
        ),
        (delivering("s3://b/../x"), "outputs[0].url: the key '../x' may not contain '..'"),
        (delivering("https://example.org/x"), "cannot be used here"),
        (delivering("/x", "/x"), "two outputs to /x"),
        ({"template": TRUE}, "has no indexes"),
        ({"template": TRUE, "repeats": 2}, "did you mean 'repeat'"),
        ({"template": TRUE, "repeat": 0}, "repeat: must be a whole number from 1"),
        ({"template": TRUE, "repeat": 10**12}, "to 10,000,000"),
        ({"template": TRUE, "repeat": 2, "vars": [{}]}, "not repeat and vars"),
        ({"template": TRUE, "vars": []}, "no rows"),
        ({"template": TRUE, "vars": [{}, "x"]}, "vars[1]: must be a map"),
        ({"template": TRUE, "vars": [{"TASK_INDEX": 5}]}, "vars[0]: TASK_INDEX is set by hpcwdl"),
        ({"template": delivering("/{% A %}"), "repeat": 5}, "outputs[0].url: the variable A has no value"),
        (
            {"template": delivering("/{% A %}"), "vars": [{"A": 1}, {"B": 1}]},
            "vars[1]: outputs[0].url: the variable A",
        ),
        ({"template": delivering("/out/{% A %}"), "vars": [{"A": "../etc"}]}, "out of its folder"),
        ({"template": delivering("/x"), "repeat": 10**6}, "indexes 0 and 1 would both deliver to /x"),
        (
            {"template": delivering("/x/{% TASK_INDEX %}", "/x/1{% TASK_INDEX %}"), "repeat": 11},
            "indexes 0 and 10",
        ),
        (
            {
                "template": delivering("{% U %}"),
                "vars": [{"U": "s3://b/k"}, {"U": "/c"}, {"U": "file:///b//k"}],
            },
            "indexes 0 and 2",
        ),
        (
            {"template": delivering("{% U %}", type="DIRECTORY"), "vars": [{"U": "/d/e"}, {"U": "/d/"}]},
            "both deliver to /d;",
        ),
        (
            {"template": {}, "partials": [TRUE, {"executors": [{"image": "x"}]}]},
            "partials[1]: executors[0].command: is missing",
        ),
        ({"template": delivering("/x"), "partials": [{}, {}]}, "indexes 0 and 1"),
    ],
)
def test_refusals_name_the_field(prepare, document, message):
    with pytest.raises(BadInput) as refusal:
        prepare(document)
    assert message in str(refusal.value)


def test_every_bad_row_of_a_table_is_named(prepare):
    Path("here").touch()
    template = TRUE | {"inputs": [{"path": "/in/{% ID %}", "url": "{% READS %}"}]}
    with pytest.raises(BadInput) as refusal:
        prepare(template, "id,reads\na,here\nb,gone\n,here\n../c,here\n")
    assert [line.split(": ")[:2] for line in str(refusal.value).splitlines()] == [
        ["rows.csv, line 3", "inputs[0].url"],
        ["rows.csv, line 4", "inputs[0].path"],
        ["rows.csv, line 5", "inputs[0].path"],
    ]


def test_cells_and_yaml_values_stay_as_written(prepare):
    template = "executors: [{command: [echo, 007, NO, '{% SAMPLE_ID %}'], ignore_error: yes}]"
    [task] = tasks(prepare(template, "\ufeffSample ID;depth;a note\r\n007;1,50;x\r\n"))
    assert task.executors[0].command == ["echo", "007", "NO", "007"]
    assert task.executors[0].env == {"SAMPLE_ID": "007", "depth": "1,50", "TASK_INDEX": "0"}
    assert task.executors[0].ignore_error is True


def test_a_yaml_list_in_the_place_of_text_is_named(prepare):
    with pytest.raises(BadInput, match=r"executors\[0\].image: must be text"):
        prepare("executors: [{command: [ls], image: [ubuntu]}]")


def test_one_folder_takes_files_of_different_names(prepare):
    template = TRUE | {"outputs": [{"path": "/o/{% TASK_INDEX %}.txt", "url": "/results/"}]}
    assert len(tasks(prepare(template, repeat=3))) == 3


def test_folders_of_one_task_may_merge(prepare):
    assert len(tasks(prepare(delivering("/d", "/d", type="DIRECTORY")))[0].outputs) == 2


def test_dsub_flags_may_be_in_capitals(prepare):
    [task] = tasks(prepare(TRUE, "--ENV ID\t--Output\nx\t/out/x\n"))
    assert task.executors[0].env == {"ID": "x", "OUTPUT_0": "/mnt/data/output/file/out/x", "TASK_INDEX": "0"}


def test_partials_merge_maps_by_key_and_objects_by_position():
    base = {
        "executors": [{"command": ["a", "b"], "env": {"X": "1", "Y": "1"}}, {"image": "i"}],
        "volumes": ["/a", "/b"],
    }
    partial = {"executors": [{"command": ["c"], "env": {"Y": "2"}}, {}, {"image": "j"}], "volumes": ["/c"]}
    assert merge(base, partial) == {
        "executors": [{"command": ["c"], "env": {"X": "1", "Y": "2"}}, {"image": "i"}, {"image": "j"}],
        "volumes": ["/c"],
    }


@given(st.text(), st.text())
def test_a_value_is_never_expanded_again(first, second):
    variables = {"A": first + "{% B %}$TASK_INDEX", "B": second, "TASK_INDEX": "3"}
    filled = substitute({"command": ["{%A%}|{%  B %}|$TASK_INDEX"], "url": "$TASK_INDEX"}, variables)
    assert filled == {"command": [f"{variables['A']}|{second}|3"], "url": "$TASK_INDEX"}


def test_rows_ask_for_their_own_resources_and_images(prepare):
    resources = {"ram_gb": "{% GB %}", "disk_gb": 2, "preemptible": True, "backend_parameters": {"gpus": 1}}
    template = {"executors": [{"command": ["true"], "image": "tool:{% GB %}"}], "resources": resources}
    run = prepare({"template": template, "vars": [{"GB": 1}, {"GB": 1.5}]})
    shards = frontend.open_plan(run, Site(), None).take(5)
    assert [shard.images for shard in shards] == [(("tool:1",),), (("tool:1.5",),)]
    assert shards[1].request == Request(memory=3 << 29, disks=(("", 2 << 30),), gpus=1, preemptible=3)


def test_an_image_file_is_found_from_where_it_was_submitted(prepare, tmp_path, monkeypatch):
    Path("tools.sif").touch()
    run = prepare({"executors": [{"command": ["true"], "image": "tools.sif"}]})
    monkeypatch.chdir("/")
    [[[image]]] = [shard.images for shard in frontend.open_plan(run, Site(), None).take(1)]
    assert image.endswith(f"{tmp_path}/tools.sif")


def test_a_saved_plan_goes_on_where_it_was(prepare):
    run = prepare({"template": TRUE | {"name": "a/b-{% N %}"}, "vars": [{"N": n} for n in range(5)]})
    plan = frontend.open_plan(run, Site(), None)
    plan.take(2)
    plan.succeeded("a_b[1]", {"outputs": ["/x"]})
    plan = frontend.open_plan(run, Site(), plan.save())
    assert [(shard.key, shard.inputs) for shard in plan.take(9)] == [
        (f"a_b[{n}]", {"N": str(n)}) for n in (2, 3, 4)
    ]
    assert json.loads(json.dumps(plan.outputs())) == {"a_b.outputs": [[], ["/x"], [], [], []]}


def test_rows_have_labels_and_their_outputs_are_told_as_they_finish(prepare):
    run = prepare(TRUE, "--label sample\t--env N\nS1\t1\nS2\t2\nS3\t3\n")
    plan = frontend.open_plan(run, Site(), None)
    assert [shard.label for shard in plan.take(2)] == ["S1", "S2"]
    plan.succeeded("task[1]", {"outputs": ["/x"]})
    plan = frontend.open_plan(run, Site(), plan.save())
    assert list(plan.finished_outputs()) == [("S2", "task.outputs", ["/x"])]
    assert plan.partial_outputs() == {"task.outputs": [None, ["/x"], None]}
    assert plan.labels() == {"S1": False, "S2": True, "S3": False}
    assert plan.newly_finished() == [("S2", (1,), {"task.outputs": ["/x"]})]
    assert plan.newly_finished() == []


def test_the_user_is_told_why_rows_have_no_labels(prepare, capsys):
    prepare(TRUE, "sample,N\nS1,1\nS1,2\n")
    assert "'S1' is also the label of rows.csv, line 2, so the rows have no labels" in capsys.readouterr().out


def test_a_stored_task_keeps_its_log_under_the_name_that_earlier_releases_gave_it():
    assert msgspec.json.decode(b'{"logbook": {"stem": "/logs/j1"}}', type=TesTask).job_log.stem == "/logs/j1"


def test_a_chosen_label_must_be_unique(prepare):
    with pytest.raises(BadInput, match=r"vars\[1\], column N: '7' is also the label of batch: vars\[0\]"):
        prepare({"template": TRUE, "vars": [{"N": 7}, {"N": 7}]}, label="N")


def test_a_repeat_of_millions_is_not_expanded(prepare):
    tracemalloc.start()
    try:
        run = prepare(delivering("/x/{% TASK_INDEX %}.bam", "/x/{% TASK_INDEX %}.bai"), repeat=10**7)
        assert frontend.open_plan(run, Site(), None).take(2)[1].key == "task[1]"
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()
    assert sum(entry.stat().st_size for entry in os.scandir(run.documents)) < 2000


@given(
    st.lists(st.lists(st.sampled_from(["a", "a.b", "a b", "a\n", "é"]), min_size=1, max_size=3), max_size=8)
)
def test_destinations_clash_exactly_when_one_holds_another(places):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(destinations, "_MOST_IN_MEMORY", 3)
        found = destinations.Destinations()
        for owner, parts in enumerate(places):
            found.add("/" + "/".join(parts), owner, "url")
        nested = any(one[: len(other)] == other[: len(one)] for one, other in combinations(places, 2))
        assert bool(list(found.clashes())) == nested


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/outs/a", "W/outs/a"),
        (
            "cd /outs && cat </outs/a >'/outs/b' --x=/outs:/outs/c -o/outs/d",
            "cd W/outs && cat <W/outs/a >'W/outs/b' --x=W/outs:W/outs/c -oW/outs/d",
        ),
        (
            "ls /tmp/declared /tmp /tmp/other /tmp/declared.bak",
            "ls W/tmp/declared /tmp /tmp/other /tmp/declared.bak",
        ),
        ('/outside ./outs a/outs $X/outs "$X"/outs ${X}/outs $(pwd)/outs s3://outs/a', None),
        ("file:///outs/a", "file://W/outs/a"),
    ],
)
def test_only_declared_paths_are_rewritten_for_the_host(tmp_path, text, expected):
    task, folder = (
        TesTask(outputs=[TesOutput("/outs/a"), TesOutput("/tmp/declared")]),
        ShardFolder(str(tmp_path)),
    )
    attempt = Attempt(Shard("t", "t", "t", "tes", ""), folder, 0, None, (), "", None)
    stage = StagedPaths(task, str(tmp_path), attempt, Effects())
    assert stage.rewrite(text).replace(str(tmp_path), "W") == (expected or text)


def test_check_needs_no_inputs_and_lists_variables(hpcwdl, tmp_path):
    template = TRUE | {"inputs": [{"path": "/in", "url": "/no/such/{% ID %}"}]}
    (tmp_path / "t.json").write_text(json.dumps(template))
    (tmp_path / "b.json").write_text(json.dumps({"template": template, "vars": [{"ID": 1}, {"ID": 2}]}))
    said = hpcwdl("check", "t.json", "b.json")
    assert "with variables: ID" in said.stdout + said.stderr
    assert "2 indexes by vars" in said.stdout + said.stderr
    assert json.loads(hpcwdl("check", "--template", "t.json").stdout) == {"ID": "String"}
