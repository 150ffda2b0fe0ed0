import json
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.readers.cells import Cell, SemicolonCell, as_bool, as_float, as_int, guess, plain
from hpcwdl.readers.compound_cells import as_list, as_mapping


@pytest.mark.parametrize(
    ("text", "number"),
    [("007", 7), ("-3", -3), ("\u22123", -3), ("7.0", 7), ("7,00", 7), ("1e3", 1000), ("1,234,567", 1234567),
     ("1.234.567", 1234567), ("12\u202f345", 12345), ("1'000", 1000), ("9223372036854775807", 2**63 - 1)],
)  # fmt: skip
def test_whole_numbers(text, number):
    assert as_int(Cell(text)) == number


@pytest.mark.parametrize(
    ("text", "number"),
    [("1.5", 1.5), ("1,5", 1.5), ("0,125", 0.125), ("1.234", 1.234), ("1,234.5", 1234.5), ("1.234,5", 1234.5),
     (".5", 0.5), ("1,5E-03", 0.0015), ("1234,567", 1234.567)],
)  # fmt: skip
def test_fractions(text, number):
    assert as_float(Cell(text)) == number


@pytest.mark.parametrize(
    ("read", "cell"),
    [
        (as_float, Cell("1,234")),
        (as_int, Cell("1,000")),
        (as_int, Cell("1.000")),
        (as_float, SemicolonCell("1.234")),
    ],
)
def test_ambiguous_numbers_are_refused_with_spellings_that_work(read, cell):
    with pytest.raises(ValueError, match="thousands or decimals") as refusal:
        read(cell)
    thousands, decimals = str(refusal.value).partition("write ")[2].split(" or ")
    assert read(type(cell)(thousands)) == pytest.approx(1000 * read(type(cell)(decimals)))


@pytest.mark.parametrize(
    "value", ["1.5", "", "1_000", "0x10", "nan", "inf", "5%", "1,2,3", "1e30", "\u0663", True, None]
)
def test_what_is_no_whole_number(value):
    with pytest.raises(ValueError, match="whole number"):
        as_int(value)


def test_booleans():
    assert [as_bool(value) for value in ("TRUE", "no", "1", "Falsch", True)] == [
        True,
        False,
        True,
        False,
        True,
    ]
    with pytest.raises(ValueError, match="neither true nor false"):
        as_bool(Cell("maybe"))


@pytest.mark.parametrize("text", ['["a", "b"]', "[a, b]", "['a','b']", "a;b", "a, b", "a\nb", "a; b;"])
def test_list_forms(text):
    assert as_list(Cell(text)) == ["a", "b"]


def test_list_items_stay_untyped_unless_the_list_is_json():
    assert [as_float(item) for item in as_list(Cell("1,5;2,5"))] == [1.5, 2.5]
    assert as_list(Cell("[007, NO]")) == ["007", "NO"]
    assert as_list(Cell("[[1], []]")) == [[1], []]
    assert as_list(Cell("one file.txt")) == ["one file.txt"]


def test_a_decimal_comma_is_not_taken_for_a_list():
    with pytest.raises(ValueError, match=r"write \[1.5\] or \[1, 5\]"):
        as_list(SemicolonCell("1,5"))


@pytest.mark.parametrize("text", ['{"a": "1", "b": "x=y"}', "{a: 1, b: x=y}", "a=1; b=x=y"])
def test_mapping_forms(text):
    assert as_mapping(Cell(text)) == {"a": "1", "b": "x=y"}


@pytest.mark.parametrize(("read", "text"), [(as_list, '["a"'), (as_mapping, "a"), (as_mapping, "{a")])
def test_broken_structures_name_the_cell(read, text):
    with pytest.raises(ValueError) as refusal:
        read(Cell(text))
    assert repr(text) in str(refusal.value)


def test_plain_and_guess_give_values_that_encode():
    value = {"k": [Cell(text) for text in ("7", "007", "0.5", "1e3", "NO", "True", "12:30")] + ["7"]}
    assert json.loads(msgspec.json.encode(plain(value))) == value
    assert msgspec.json.encode(guess(value)) == b'{"k":[7,"007",0.5,"1e3","NO",true,"12:30","7"]}'


@given(st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False, allow_infinity=False))
def test_numbers_read_back_as_python_writes_them(whole, fraction):
    assert as_int(Cell(whole)) == whole
    assert as_float(Cell(fraction)) == fraction


@given(
    st.text("019.,e-[]{}:;='\" a&*!\n", max_size=10), st.sampled_from([as_int, as_float, as_list, as_mapping])
)
def test_any_text_gives_a_value_of_the_type_or_a_value_error(text, read):
    with suppress(ValueError):
        assert type(read(Cell(text))) is {as_int: int, as_float: float, as_list: list, as_mapping: dict}[read]
