"""A large value that many shards share is stored, summed up and reported once, however it is nested."""

import json
import os
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.wdl_driver import open_plan

from hpcwdl.cache import fingerprints
from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure, Request
from hpcwdl.report import error_json
from hpcwdl.store import values
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.ledger import Failed
from hpcwdl.store.queue import Tries
from hpcwdl.store.state import RunState

INFO = SimpleNamespace(
    no_new_calls=False,
    token="t",
    executor="local",
    totals={},
    reuse=None,
    folder="/run",
    source="",
    site_file=None,
)


def scatter(wdl, wdl_type, expression, names, count=5):
    run = wdl.prepare(
        f"""struct S {{ Int i  Array[File] all }}
        task t {{ input {{ {wdl_type} s }} command <<< ~{{defined(s)}} >>> }}
        workflow w {{ input {{ Array[String] all }}
          scatter (i in range({count})) {{ call t {{ input: s = {expression} }} }} }}""",
        inputs={"all": names},
    )
    return run, open_plan(run).take(count)


@pytest.mark.parametrize(
    ("wdl_type", "expression"),
    [
        ("S", "S { i: i, all: all }"),
        ("Pair[Int, Array[S]]", "(i, [S { i: i, all: all }])"),
        ("Array[Array[File]]", '[all, ["/~{i}"]]'),
        ("Map[String, Array[String]]", '{"~{i}": all}'),
        ("Object", "object { i: i, all: all }"),
        ("Pair[Int, String]", '(i, sep(" ", all))'),
    ],
)
def test_it_is_encoded_and_stored_once(wdl, monkeypatch, wdl_type, expression):
    stored, store = [], values._store
    monkeypatch.setattr(values, "_store", lambda *given: stored.append(given) or store(*given))
    run, shards = scatter(wdl, wdl_type, expression, [f"/data/sample-{n}" for n in range(300)])
    assert len(stored) == len(os.listdir(run.values)) == 1
    assert len(msgspec.json.encode(shards)) < 2000
    assert "/data/sample-299" in json.dumps(values.load_value(run, shards[-1].inputs["s"]))


def test_its_files_are_looked_at_once_and_still_decide_the_fingerprint(wdl, monkeypatch):
    names = [str(wdl.write(f"data/sample-{n}", "")) for n in range(150)]
    looks, stamp = [], fingerprints.stamp
    monkeypatch.setattr(fingerprints, "stamp", lambda path, *rest: looks.append(path) or stamp(path, *rest))

    def take():
        run, shards = scatter(wdl, "S", "S { i: i, all: all }", names)
        taker = fingerprints.Fingerprinter(run, INFO)
        return [taker.take(shard, taker.describe(shard), (), Request()) for shard in shards]

    first = take()
    assert len(looks) == len(names)
    assert first == take()
    assert first[0] != first[1]
    wdl.write("data/sample-70", "changed")
    assert first[0] != take()[0]


def test_the_error_json_holds_it_once_and_then_names_its_file(wdl):
    names = [f"/data/sample-{n}" for n in range(70_000)]
    run, shards = scatter(wdl, "Pair[Int, Array[String]]", "(i, all)", names, count=3)
    state = RunState()
    state.failed = {s.key: Failed(s, Failure(ErrorType.COMMAND_FAILED, "no"), Tries()) for s in shards}
    state.calls["w.t"] = SimpleNamespace(succeeded=0)
    first, _, last = json.loads(b"".join(error_json.error_document(run, INFO, state)))["tasks"].values()
    assert first["inputs"] == {"s": {"left": 0, "right": names}}
    assert last["inputs"]["s"]["left"] == 2
    with open(last["inputs"]["s"]["right"]["storedIn"]) as stream:
        assert json.load(stream) == names


LEAVES = st.one_of(st.none(), st.integers(0, 9), st.sampled_from(["", "x" * 1500, "y" * 3000, "$stored"]))
KEYS = st.sampled_from(["a", "b", "$stored"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner))


@given(st.lists(VALUES, max_size=3))
def test_any_value_comes_back_as_it_was(tmp_path_factory, value):
    run = RunFolder(str(tmp_path_factory.getbasetemp() / "values"))
    packed = values.ValueStore(run).store(value)
    assert values.load_value(run, packed) == value
    assert values.whole_text(run, packed) == msgspec.json.encode(value)
