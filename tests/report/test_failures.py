import itertools
import json
import re
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cluster import until
from support.recorded_run import EXIT_1, RecordedRun

from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure
from hpcwdl.report import failures
from hpcwdl.report.explanations import explain_failures
from hpcwdl.units import parse_ranges

SCHEMA = json.loads((Path(__file__).parents[2] / "docs" / "error.schema.json").read_text())


def explain(run, most=None):
    return explain_failures(run.folder, run.info, run.look().state, most)


def test_alike_failures_take_a_few_lines_and_few_reads(tmp_path, monkeypatch):
    missing = Failure(ErrorType.OUTPUT, "the output /data/s{i}/out.bam of sample{i} is missing")
    recorded = RecordedRun(tmp_path / "run")
    run = recorded.add("wf.a", [3, *range(10, 1009)], failure=missing, stderr="line {i} is bad").end("failed")
    reads, read_tail = [], failures.read_tail
    monkeypatch.setattr(failures, "read_tail", lambda *arguments: reads.append(1) or read_tail(*arguments))
    assert explain(run).split("\n\n")[1].splitlines() == [
        "wf.a[3,10-1008] (1,000 shards)",
        "  OutputError (for example, in wf.a[3]): the output /data/s3/out.bam of sample3 is missing",
        "  stderr of wf.a[3] ends:",
        "    | line 3 is bad",
    ]
    assert len(reads) <= failures.LOGS_COMPARED + 1


def test_different_causes_stay_apart_and_the_advice_covers_them(tmp_path):
    recorded = RecordedRun(tmp_path / "run")
    recorded.add("wf.a", range(20, 40), failure=Failure(ErrorType.CANCELLED, "its job was cancelled"))
    recorded.add("wf.a", [0], failure=EXIT_1, stderr="disk quota exceeded")
    recorded.add("wf.a", [1, 2, 3], failure=EXIT_1, stderr="bad header in s{i}.bam")
    for index, size in ((4, "8G"), (5, "16G")):
        recorded.add(
            "wf.a", [index], failure=Failure(ErrorType.OUT_OF_MEMORY, f"resubmit with --memory {size}")
        )
    run = recorded.add("wf.b", [0], failure=Failure(ErrorType.TIMEOUT, "resubmit with --time 1h30m")).end(
        "failed"
    )
    text = explain(run)
    assert re.findall(r"^wf\.\S+", text, re.MULTILINE) == ["wf.a[0-3]", "wf.a[4-5]", "wf.b[0]", "wf.a[20-39]"]
    assert "    | bad header in s1.bam\n  stderr of wf.a[0] ends: disk quota exceeded\n" in text
    assert text.endswith(" --memory 16G --time 1h30m")
    assert "and 21 more with other causes" in explain(run, 2)


@given(st.integers(1, 3).flatmap(lambda depth: st.sets(st.tuples(*[st.integers(0, 3)] * depth), min_size=1)))
def test_index_ranges_name_exactly_the_failed_shards(indexes):
    named = []
    for part in failures._show_keys(
        ["a" + "".join(f"[{i}]" for i in index) for index in sorted(indexes)]
    ).split(", "):
        levels = [itertools.chain(*parse_ranges(ranges)) for ranges in re.findall(r"\[(.*?)\]", part)]
        named += itertools.product(*levels)
    assert sorted(named) == sorted(indexes)


WAYS_TO_FAIL = """
version 1.1
workflow wf {
  input { Int nap = 0 }
  scatter (i in range(4)) { scatter (j in [0]) { call t { input: i = i, nap = nap } } }
  call t as fine { input: i = 9, nap = 0 }
  call t as unready { input: i = 9, nap = 0, divisor = fine.n - 1 }
  Int fault = [1][fine.n]
}
task t {
  input { Int i  Int nap  Int divisor = 1 }
  command <<<
    case ~{i} in 0) echo oops; exit 42;; 1) ;; 2) echo x > n;;
    3) sleep ~{nap}; kill -9 $$;; *) echo 1 > n;; esac
  >>>
  output { File f = "n"  Int n = read_int(f) }
  runtime { cpu: 1 / divisor  memory: "256 MiB" }
}
"""


def test_the_schema_is_sound_and_lists_every_built_in_type():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    assert SCHEMA["$defs"]["task"]["properties"]["errorType"]["examples"] == [
        kind.value for kind in ErrorType
    ]


def test_local_errors_fit_the_schema(hpcwdl, tmp_path):
    (tmp_path / "wf.wdl").write_text(WAYS_TO_FAIL)
    result = hpcwdl("submit", "wf.wdl", "--dir", "run", "--wait", check=1)
    document = json.loads(result.stdout)
    jsonschema.validate(document, SCHEMA)
    kinds = {entry["errorType"] for entry in document["tasks"].values()}
    assert kinds >= {"CommandFailed", "OutputError", "EvaluationError"}
    assert "hpcwdl submit FILE ... --reuse run" in result.stderr
    assert "exited with code 42\n  stdout ends:\n    | oops\n" in result.stderr
    assert "never ran" in hpcwdl("logs", "run", "unready", check=1).stderr
    assert "never became ready" in hpcwdl("debug", "run", "unready", check=1).stderr
    del document["tasks"]["wf.t[0][0]"]["returnCode"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, SCHEMA)


def test_errors_on_slurm_fit_the_schema_while_running_and_once_cancelled(hpcwdl, slurm, tmp_path):
    def errors():
        document = json.loads(hpcwdl("errors", "run", "--json").stdout)
        jsonschema.validate(document, SCHEMA)
        return document["tasks"]

    (tmp_path / "wf.wdl").write_text(WAYS_TO_FAIL)
    hpcwdl.popen("submit", "wf.wdl", "nap=300", "--dir", "run", "--wait").stderr.readline()
    assert until(lambda: errors().get("wf.t[0][0]"), "the first failure")["slurm"]["partition"] == "short"
    hpcwdl("cancel", "run")
    assert errors()["wf.t[3][0]"]["errorType"] == "Cancelled"
