import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.errors import BadInput
from hpcwdl.readers.text import decode, read_text

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=12)


@given(TEXTS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_short_unicode_text_is_never_misread(text, encoding):
    assert decode(text.encode(encoding), "file") == text


@pytest.mark.parametrize("text", ["é", "Müller;5 µl;€\n", "x" * 100_000 + "naïve"], ids=len)
def test_windows_1252(text):
    assert decode(text.encode("cp1252"), "file") == text


def test_big_endian_utf_16():
    assert decode("\ufeffé,b\n".encode("utf-16-be"), "file") == "é,b\n"


def test_a_declaration_in_the_text_changes_nothing():
    assert decode("# coding: cp1252\né".encode(), "file").endswith("é")


def test_every_line_ending_becomes_lf():
    assert decode(b"a\r\nb\rc\n", "file") == "a\nb\nc\n"


def test_binary_content_is_refused():
    with pytest.raises(BadInput, match=r"reads\.bam: is not text"):
        decode(b"BAM\x01\x00\x00", "reads.bam")


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(BadInput, match="gone: cannot be read: No such file"):
        read_text(tmp_path / "gone")
    with pytest.raises(BadInput, match="Is a directory"):
        read_text(tmp_path)


def test_an_oversized_file_is_refused_unread(tmp_path):
    path = tmp_path / "huge.json"
    path.touch()
    os.truncate(path, 2**40)
    with pytest.raises(BadInput, match="limit of 1 GiB"):
        read_text(path)


def test_a_pipe_can_be_read():
    reader, writer = os.pipe()
    os.write(writer, b"a,b\n")
    os.close(writer)
    assert read_text(f"/dev/fd/{reader}") == "a,b\n"
    os.close(reader)
