import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.units import parse_duration, parse_ranges, parse_size, show_duration, show_ranges


@pytest.mark.parametrize(
    ("text", "size"), [("8G", 8 << 30), ("1.5 GiB", 3 << 29), ("2gb", 2 * 10**9), ("0.1K", 103), ("7 B", 7)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 5400), ("1h30m", 5400), ("2 days", 172800), ("5:30", 330), ("1:00:05", 3605), ("1-12", 129600)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@given(st.text("0123456789.,:- eGiBhmd"))
def test_any_text_is_read_or_refused_with_an_example(text):
    for parse in (parse_size, parse_duration, parse_ranges):
        try:
            assert parse(text) is not None
        except ValueError as error:
            assert "write" in str(error)


@given(st.integers(1, 1439))
def test_a_suggested_time_reads_back(minutes):
    assert parse_duration(show_duration(60 * minutes)) == 60 * minutes


@given(st.sets(st.integers(0, 40), min_size=1))
def test_ranges_read_back(indexes):
    assert [i for span in parse_ranges(show_ranges(indexes)) for i in span] == sorted(indexes)
