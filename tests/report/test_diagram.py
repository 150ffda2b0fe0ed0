from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.frontend import Submission
from hpcwdl.report.diagram import BOX_HEIGHT, BOX_WIDTH, draw
from hpcwdl.report.status import CallStatus, Status
from hpcwdl.site.settings import Site
from hpcwdl.store.folder import RunFolder
from hpcwdl.wdl import frontend
from hpcwdl.wdl.call_graph import call_graph

WORKFLOW = """version 1.1
import "inner.wdl"
workflow w {
  call inner.t as list
  call inner.t as flag
  scatter (item in [list.out]) { call inner.t as each }
  if (flag.out == "yes") { call inner.steps { input: s = sep(",", each.out) } }
  call inner.t as last after steps
}"""
INNER = """version 1.1
task t { input { String s = "" } command {} output { String out = s } }
workflow steps { input { String s } call t as one { input: s } call t as two { input: s = one.out } }"""


def status_of(*calls):
    return Status("", "", "", "running", "local", 0, None, 0, list(calls), None, [], None, False)


def test_calls_follow_through_scatters_conditions_subworkflows_and_after(tmp_path):
    (tmp_path / "w.wdl").write_text(WORKFLOW)
    (tmp_path / "inner.wdl").write_text(INNER)
    run = RunFolder(str(tmp_path / "run"))
    frontend.prepare(Submission([tmp_path / "w.wdl"]), run, Site(), print)
    assert call_graph(run, 6) == {
        "w.list": [],
        "w.flag": [],
        "w.each": ["w.list"],
        "w.steps.one": ["w.flag", "w.each"],
        "w.steps.two": ["w.flag", "w.steps.one"],
        "w.last": ["w.flag", "w.steps.one", "w.steps.two"],
    }
    assert call_graph(run, 5) == {}


def test_a_box_has_its_calls_most_pressing_state_and_an_implied_wait_no_curve():
    counts = {"w.a": (0, 0, 4, 0), "w.b": (1, 1, 1, 1), "w.c": (3, 1, 0, 0)}
    calls = [CallStatus(name, 4, *each, 0, 0, 0, None, []) for name, each in counts.items()]
    drawn = draw({"w.a": [], "w.b": ["w.a"], "w.c": ["w.a", "w.b"], "w.d": ["w.c"]}, status_of(*calls))
    assert [(box.name, box.state, box.counts) for box in drawn.boxes] == [
        ("a", "succeeded", "4/4 done"),
        ("b", "failed", "1/4, 1 failed"),
        ("c", "running", "0/4, 1 running"),
        ("d", "idle", "not run"),
    ]
    assert len(drawn.curves) == 3


@given(st.lists(st.sets(st.integers(0, 11), max_size=3), min_size=1, max_size=12))
def test_boxes_stay_apart_and_inside(waits):
    awaited = {f"w.c{i}": [f"w.c{j}" for j in sorted(others) if j < i] for i, others in enumerate(waits)}
    drawn = draw(awaited, status_of())
    assert len(drawn.boxes) == len(waits)
    assert all(
        0 <= b.x <= drawn.width - BOX_WIDTH and 0 <= b.y <= drawn.height - BOX_HEIGHT for b in drawn.boxes
    )
    assert all(
        abs(a.x - b.x) > BOX_WIDTH or abs(a.y - b.y) > BOX_HEIGHT for a, b in combinations(drawn.boxes, 2)
    )
