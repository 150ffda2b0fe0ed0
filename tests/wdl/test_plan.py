"""Which shards become ready when."""

import json
import os
import random
import threading

import pytest
from support.wdl_driver import open_plan

from hpcwdl.errors import ErrorType
from hpcwdl.frontend import Submission
from hpcwdl.site.settings import Site
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import load_value
from hpcwdl.wdl import frontend

STEP = """
task step {
  input { Int n = 0  Array[Int] many = []  File? file }
  command {}
  output { Int out = n + 1 }
}
"""


class Steps:
    """Plays the engine for a workflow of `step` calls."""

    def __init__(self, run):
        self.run, self.plan, self.shards = run, open_plan(run), {}

    def ready(self, limit=1000):
        shards = self.plan.take(limit)
        assert not self.shards.keys() & {shard.key for shard in shards}
        self.shards |= {shard.key: shard for shard in shards}
        return sorted(shard.key for shard in shards)

    def finish(self, *keys):
        for key in keys:
            self.plan.succeeded(key, {"out": self.shards[key].inputs.get("n", 0) + 1})
        return self.ready()


@pytest.fixture
def steps(wdl):
    def start(body, sub="", **submission):
        wdl.write("sub.wdl", f"version 1.1\nworkflow sub {{ {sub} }}{STEP}")
        return Steps(wdl.prepare(f'import "sub.wdl" as lib\nworkflow w {{ {body} }}{STEP}', **submission))

    return start


def test_an_item_goes_on_without_its_siblings_and_a_gather_waits_only_for_its_own_call(steps):
    run = steps("""
        scatter (i in range(2)) { call step as a { input: n = i }  call step as b { input: n = a.out } }
        call step as c { input: many = a.out }""")
    assert run.ready() == ["w.a[0]", "w.a[1]"]
    assert run.finish("w.a[1]") == ["w.b[1]"]
    assert run.finish("w.a[0]") == ["w.b[0]", "w.c"]
    assert run.shards["w.c"].inputs == {"many": [1, 2]}


def test_a_subworkflow_holds_up_neither_its_calls_nor_its_outputs(steps):
    run = steps(
        """call step as slow
        scatter (i in [7]) {
          call lib.sub { input: early = i, late = slow.out }
          call step as next { input: many = sub.first }
        }""",
        """input { Int early  Int late }
        scatter (j in range(2)) { call step as x { input: n = early + j } }
        call step as y { input: n = late }
        output { Array[Int] first = x.out  Int second = y.out }""",
    )
    assert run.ready() == ["w.slow", "w.sub[0].x[0]", "w.sub[0].x[1]"]
    assert run.finish("w.sub[0].x[0]", "w.sub[0].x[1]") == ["w.next[0]"]
    assert run.finish("w.slow") == ["w.sub[0].y"]
    shard = run.shards["w.sub[0].x[1]"]
    assert (shard.call, shard.name, shard.index, shard.inputs) == ("w.sub.x", "step", (0, 1), {"n": 8})


def test_a_skipped_call_waits_for_nothing(steps):
    run = steps("""
        call step as slow
        if (false) { scatter (i in [1]) { call step as never { input: n = slow.out } } }
        scatter (i in range(0)) { call step as none { input: n = slow.out } }
        call step as next { input: n = length(select_first([never.out, none.out])) }""")
    assert run.ready() == ["w.next", "w.slow"]


def test_after_waits_for_every_call_of_a_subworkflow_and_holds_all_of_another(steps):
    run = steps("call lib.sub as one  call lib.sub as two after one", "scatter (i in range(2)) { call step }")
    assert run.ready() == ["w.one.step[0]", "w.one.step[1]"]
    assert run.finish("w.one.step[0]") == []
    assert run.finish("w.one.step[1]") == ["w.two.step[0]", "w.two.step[1]"]


def test_none_asks_a_subworkflow_for_its_default(steps):
    run = steps(
        "Int? none = None  call lib.sub { input: n = none, m = none }",
        "input { Int n = 5  Int? m = 6 }  call step { input: n = n, many = select_all([m]) }",
    )
    assert run.shards[run.ready()[0]].inputs == {"n": 5, "many": []}


def test_all_that_does_not_depend_on_a_fault_goes_on(steps):
    run = steps("""
        scatter (i in range(3)) {
          Int share = 6 / i
          call step as a { input: n = share }
          call step as b { input: n = [1, 2][i] }
        }""")
    assert run.ready() == ["w.a[1]", "w.a[2]", "w.b[0]", "w.b[1]", "w.b[2]"]
    assert run.plan.faults() == ["main.wdl:5: share: division by zero (in item [0])"]
    problem = run.shards["w.b[2]"].problem
    assert problem.error_type == ErrorType.EVALUATION
    assert problem.reason.startswith("main.wdl:7: input n: index 2")
    assert run.plan.outputs() is None


def test_a_wide_scatter_unfolds_only_as_far_as_asked_and_later_calls_come_first(steps):
    run = steps("""
        call step as first
        scatter (i in range(1000)) { scatter (j in range(1000)) {
          call step as a { input: n = first.out }  call step as b { input: n = a.out }
        } }
        output {}""")
    assert run.ready() == ["w.first"]
    run.plan.succeeded("w.first", {"out": 1})
    assert run.ready(2) == ["w.a[0][0]", "w.a[0][1]"]
    run.plan.succeeded("w.a[0][1]", {"out": 1})
    assert run.ready(1) == ["w.b[0][1]"]
    assert len(run.plan.save()) < 20_000


def test_a_large_value_is_stored_once_in_shards_and_in_a_saved_plan(steps):
    run = steps(
        "Array[Int] all = range(5000)  scatter (i in range(200)) { Array[Int] same = all"
        "  call lib.sub { input: many = select_first([same]) } } output {}",
        "input { Array[Int] many }  call step { input: many, file = write_lines(['x']) }",
    )
    assert len(run.ready()) == 200
    assert len(os.listdir(run.run.values)) == len(os.listdir(run.run.written)) == 1
    assert load_value(run.run, run.shards["w.sub[199].step"].inputs["many"]) == list(range(5000))
    assert len(run.plan.save()) < 100_000


def test_any_order_of_results_with_any_saves_gives_the_same_shards_and_outputs(steps):
    first = steps(
        """input { Int size }
        call step as start { input: n = size }
        scatter (i in range(start.out)) {
          if (i % 2 == 0) { call lib.sub { input: size = i, base = start.out } }
          call step as each { input: many = select_first([sub.outs, []]), file = write_json(i) }
        }
        call step as last after each { input: many = flatten(select_all(sub.outs)) }
        output { Array[Array[Int]?] outs = sub.outs  Int end = last.out }""",
        """input { Int size  Int base }
        scatter (j in range(size)) {
          call step as a { input: n = j }  call step as b { input: n = a.out + base }
        }
        output { Array[Int] outs = b.out }""",
        inputs={"size": 4},
    )
    histories = []
    for seed in range(25):
        draw, run, running = random.Random(seed), Steps(first.run), []
        while running := running + run.ready(draw.randint(1, 4)):
            key = running.pop(draw.randrange(len(running)))
            run.plan.succeeded(key, {"out": run.shards[key].inputs.get("n", 0) + 1})
            if draw.random() < 0.3:
                run.plan = open_plan(run.run, run.plan.save())
        assert run.plan.outputs() == {"w.outs": [[], None, [7, 8], None, [7, 8, 9, 10]], "w.end": 1}
        histories.append(run.shards)
    assert len(histories[0]) == 19
    assert all(history == histories[0] for history in histories)


def test_rows_of_a_workflow_survive_a_save(steps, wdl):
    rows = wdl.write("rows.csv", "n,step.many\n1,\n,4;5\n3,\n")
    run = steps("input { Int n = 9 }  call step { input: n }  output { Int out = step.out }", rows=rows)
    assert run.ready(1) == ["w[0].step"]
    run.plan = open_plan(run.run, run.plan.save())
    assert run.ready() == ["w[1].step", "w[2].step"]
    assert (run.shards["w[1].step"].call, run.shards["w[1].step"].inputs) == (
        "w.step",
        {"n": 9, "many": [4, 5]},
    )
    run.finish(*reversed(run.shards))
    assert run.plan.outputs() == {"w.out": [2, 10, 4]}


def test_instances_are_named_by_their_caller_and_finish_one_by_one(wdl):
    file = wdl.write("w.wdl", "version 1.1\nworkflow w { input { Int n = 5 } call step { input: n } }" + STEP)
    run = RunFolder(str(wdl.folder / "run"))
    frontend.prepare_instances(file, [{"w.n": 1}, {}], run, "jobs", Site(), prefixes=["job[4]", "other"])
    plan = frontend.open_instances(run, "jobs", Site(), None)
    assert [(s.key, s.call, s.inputs) for s in plan.take(9)] == [
        ("job[4].step", "job.step", {"n": 1}),
        ("other.step", "other.step", {"n": 5}),
    ]
    plan.succeeded("other.step", {"out": 6})
    assert (plan.take(9), plan.finished(), plan.finished()) == ([], [(1, {"step.out": 6})], [])


def test_what_is_known_before_anything_runs(wdl):
    text = """
        workflow w {
          input { String tag = "1"  Boolean extra = false  File needed }
          call t as a { input: image = "first:" + tag }
          scatter (i in range(3)) { call t as b { input: image = "second", cpu = 8, memory = a.out } }
          if (extra) { call t as c { input: image = "unused" } }
          if (a.out > 0) { call t as d { input: image = "perhaps", cpu = 99 } }
        }
        task t {
          input { String image  Int cpu = 1  Int memory = 1 }
          command {}
          runtime { docker: image  cpu: cpu  memory: memory }
          output { Int out = 1 }
        }"""
    wdl.prepare(text, assignments={"needed": "main.wdl"})
    assert wdl.prepared.totals == {"w.a": 1, "w.b": 3}
    assert [(shard.call, shard.request.cpu) for shard in wdl.prepared.foreseen] == [("w.a", 1), ("w.b", 8)]
    submission = Submission([wdl.folder / "main.wdl"], assignments={"tag": "2"})
    assert [each.names for each in frontend.transfers(submission, Site())] == [
        ("first:2",),
        ("second",),
        ("perhaps",),
    ]
    assert json.dumps(frontend.template(submission)) == '{"w.needed": "File"}'
    assert frontend.check(submission, Site(), print) == "WDL 1.1, workflow w, 1 task"


def test_an_output_that_shows_late_is_waited_for(wdl):
    text = """workflow w { call t  output { Int n = read_int(t.file) } }
        task t { command {} output { File file = "n" } }"""
    run = wdl.prepare(text)
    plan, file = open_plan(run), f"{run.calls}/n"
    plan.succeeded(plan.take(1)[0].key, {"file": file})
    threading.Timer(0.1, wdl.write, (file, "7")).start()
    assert (plan.take(1), plan.outputs()) == ([], {"w.n": 7})
