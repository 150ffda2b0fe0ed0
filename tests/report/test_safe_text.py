import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.masking import secrets_in
from hpcwdl.report.safe_text import last_lines, printable, spreadsheet_cell, without_secrets


@given(st.text(st.characters() | st.sampled_from("\x1b[]m0;\x9b\r\a\udc80")))
def test_no_control_character_gets_through(text):
    assert all(c in "\n\t" or unicodedata.category(c) not in ("Cc", "Cs") for c in printable(text))


def test_a_log_ends_as_a_terminal_would_show_it():
    assert last_lines("a\n\x1b[1;31mé [b]\x1b[0m\r\n\n10%\r100%\r\n\n", 2) == ["é [b]", "100%"]


@pytest.mark.parametrize(
    "text",
    [
        "curl: https://me:hunter2@example.org/a failed",
        "'https://example.org:8443/a:b?X-Amz-Signature=hunter2&x=1'",
        "postgresql://me:hunter2@db/x",
        "+ export AWS_SECRET_ACCESS_KEY=hunter2",
        "tool --password=hunter2",
        '{"token": "hunter2"}',
        "api_token: hunter2",
        "> Authorization: Bearer hunter2",
    ],
)
def test_secrets_are_hidden(text):
    assert "hunter2" not in without_secrets(text)


@pytest.mark.parametrize(
    "text", ["unexpected token: fi", "s3://bucket/a@b?c", "see https://example.org/help"]
)
def test_ordinary_messages_are_kept(text):
    assert without_secrets(text) == text


def test_a_secret_of_the_environment_is_hidden_without_its_name():
    known = secrets_in(
        {"GITHUB_TOKEN": "abcdefgh", "TOKENIZERS_PARALLELISM": "true", "HOME": "/home/someone"}
    )
    assert without_secrets("abcdefgh true /home/someone", known) == "*** true /home/someone"


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", '"=1"'])
def test_a_formula_stays_text(text):
    assert spreadsheet_cell(text) == f"'{text.strip()}"
