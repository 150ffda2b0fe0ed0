import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.errors import BadInput
from hpcwdl.readers.cells import Cell
from hpcwdl.readers.depth import MAX_DEPTH
from hpcwdl.readers.documents import LazyList, parse_json, parse_yaml, read_document


@pytest.fixture
def read(tmp_path):
    def read(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_document(tmp_path / name)

    return read


@pytest.mark.parametrize("name", ["inputs.json", "inputs.txt"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_json_keeps_its_types_and_the_last_of_two_keys(read, name, encoding):
    assert read(name, '{"a": 1,\r\n "b": "é", "a": 2}', encoding) == {"a": 2, "b": "é"}


def test_long_arrays_can_be_left_for_later(tmp_path):
    path = tmp_path / "batch.json"
    path.write_text('{"template": [1], "vars": [ {"a": "é"}, [] ], "partials": 3}')
    document = read_document(path, lazy=("vars", "partials"))
    assert (document["template"], document["partials"]) == ([1], 3)
    assert isinstance(document["vars"], LazyList)
    assert list(document["vars"]) == list(document["vars"]) == [{"a": "é"}, []]
    path.write_text('{"vars": [{},\n{"a" 1}]}')
    with pytest.raises(BadInput, match="line 2, column 6"):
        read_document(path, lazy=("vars",))


def test_yaml_plain_scalars_stay_as_written(read):
    document = read(
        "in.yml", "plain: [NO, 007, 1e3, 12:30, 2024-01-02]\nquoted: ['7', !!str 8]\nnone: ~\n1: on"
    )
    assert document == {
        "plain": ["NO", "007", "1e3", "12:30", "2024-01-02"],
        "quoted": ["7", "8"],
        "none": None,
        "1": "on",
    }
    assert {type(item) for item in document["plain"]} == {Cell}
    assert {type(item) for item in [*document["quoted"], *document]} == {str}


def test_yaml_merges_prefer_own_keys_then_earlier_bases(read):
    text = "---\na: &a {x: a, y: a}\nb: &b {y: b, z: b}\nc:\n  x: own\n  <<: [*a, *b]\n---\n"
    assert read("in.yaml", text)["c"] == {"x": "own", "y": "a", "z": "b"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"é": 1,\n "é": x}', "line 2, column 7: is not valid JSON"),
        ("a.json", '{"a": 1,\n}', "line 2, column 1: is not valid JSON: trailing comma"),
        ("a.json", '{\n  // why\n"a": 1}', "line 2, column 3: .* no comments"),
        ("a.json", "{\u201ca\u201d: 1}", "column 2: .* straight double quotes"),
        ("a.json", '{"a": [1,\n2', "line 2, .* still open"),
        ("a.json", '{"a": NaN}', "not valid JSON"),
        ("a.json", " \n", "is empty"),
        ("a.yaml", "a:\n\tb: 1", "line 2, column 1: .* not tabs"),
        ("a.yaml", "a: 1\nb: {% TASK_INDEX %}", "line 2, .* in quotes"),
        ("a.yaml", "a: *.fq", "line 1"),
        ("a.yaml", "a: &a [*a]", "no finished anchor"),
        ("a.yaml", "a: !ref b", "unknown tag"),
        ("a.yaml", "a: 1\n---\nb: 2", "line 3, .* second document"),
        ("a.yaml", "a: {{name}}", "a key must be text"),
    ],
)
def test_faults_give_their_place(read, name, text, message):
    with pytest.raises(BadInput, match=f"{name}.*{message}"):
        read(name, text)


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_nesting_has_a_limit(read, name):
    assert read(name, "[" * MAX_DEPTH + "]" * MAX_DEPTH)
    for depth in (MAX_DEPTH + 1, 200_000):
        with pytest.raises(BadInput, match=r"limit of 100 levels|maximum nesting depth"):
            read(name, "[" * depth + "]" * depth)


def test_an_alias_bomb_is_refused(read):
    lines = ["l0: &l0 [x]"] + [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 30)]
    with pytest.raises(BadInput, match="aliases repeat more than"):
        read("bomb.yaml", "\n".join(lines))


def test_aliases_cannot_nest_past_the_limit(read):
    with pytest.raises(BadInput, match="limit of 100 levels"):
        read("deep.yaml", "\n".join(["l0: &l0 x"] + [f"l{n}: &l{n} [*l{n - 1}]" for n in range(1, 200)]))


WORDS = st.text(st.characters(codec="utf-8"), max_size=6)
TREES = st.recursive(
    st.none() | WORDS, lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner), max_leaves=8
)


@given(TREES)
def test_both_formats_read_back_what_was_written(tree):
    assert parse_json(json.dumps(tree), "file") == tree
    assert parse_yaml(yaml.safe_dump(tree), "file") == tree


def test_a_markdown_fence_around_json_is_named(tmp_path):
    (tmp_path / "in.json").write_text("```json\n{}\n```\n")
    with pytest.raises(BadInput, match=r"line 1.*remove Markdown's"):
        read_document(tmp_path / "in.json")
