import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl import masking
from hpcwdl.masking import copy_masked, mask, secrets_among
from hpcwdl.report.secrets import masked_tail


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("API_TOKEN", "opensesame", "opensesame"),
        ("db_pass", "hunter2", "hunter2"),
        ("ENCRYPTION_KEY", "opensesame", "opensesame"),
        ("PGPASSWORD", "a b c d", "a b c d"),
        ("GITHUB_PAT", "opensesame", "opensesame"),
        ("X", "ghp_16C7e42F292c6912E7710c838347Ae178B4a", "ghp_16C7e42F292c6912E7710c838347Ae178B4a"),
        ("DATABASE", "postgresql://me:hunter2@db/x", "hunter2"),
        ("READS", "https://example.org/a.fq?Expires=1&Signature=opensesame", "opensesame"),
        ("SSH_KEY", "-----BEGIN-----\nopensesame\n-----END-----", "opensesame"),
    ],
)
def test_a_secret_is_told_by_its_name_its_look_or_its_place_in_a_url(name, value, secret):
    assert mask(f"it said {secret}.", secrets_among([(name, value)])) == "it said ***."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SAMPLE", "HG00096NA12878L001S17R1"),
        ("fastq_md5", "9e107d9d372bb6826bd81d3542a419d6"),
        ("ADAPTER", "AGATCGGAAGAGCACACGTCTGAACTCCAGTCA"),
        ("QC_PASS", "true"),
        ("OBJECT_KEY", "reads/a.fq.gz"),
        ("MAX_TOKENS", "4096"),
        ("SECRETOME", "liver"),
        ("BAM", "/data/9e107d9d372bb6826bd81d3542a419d6/a.bam"),
        ("URL", "https://example.org:8443/a.fq"),
    ],
)
def test_ordinary_values_are_no_secrets(name, value):
    assert secrets_among([(name, value)]) == []


@given(st.lists(st.sampled_from(["abcd", "abcdef", "ab", "x", "\n"])), st.integers(1, 9))
def test_a_log_is_masked_wherever_its_reads_end(words, chunk):
    text, copy = "".join(words), io.BytesIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masking, "_CHUNK_BYTES", chunk)
        copy_masked(io.BytesIO(text.encode()), copy, ["abcd", "abcdef"])
    assert copy.getvalue().decode() == text.replace("abcdef", "***").replace("abcd", "***")


@pytest.mark.parametrize("size", range(1, 30))
def test_a_logs_end_never_starts_with_half_a_secret(tmp_path, size):
    (tmp_path / "log").write_text("..SESAME..SESAME....")
    tail = masked_tail(str(tmp_path / "log"), size, ["SESAME"])
    assert tail and "..***..***....".endswith(tail)


def test_a_workflows_inputs_are_masked_by_name_at_any_depth():
    inputs = {
        "w.login": {"user": "ann", "password": "hunter2"},
        "tokens_file": "a.txt",
        "credentials": [{"id": "opensesame"}],
        "license_key": __file__,
        "barcode": "HG00096NA12878L001S17R1",
        "note": "see https://me:hunter2@example.org/a?sig=1 with Bearer abcd1234",
    }
    assert masking.mask_values(inputs, ["abcd1234"]) == inputs | {
        "w.login": {"user": "ann", "password": "***"},
        "credentials": [{"id": "***"}],
        "note": "see https://example.org/a with Bearer ***",
    }


@pytest.mark.parametrize(
    ("program", "found"),
    [
        ('String api_token = "opensesame"', ["opensesame"]),
        ("curl 'https://example.org/a?id=12345&token=opensesame'", ["opensesame"]),
        ("curl https://me:hunter2@example.org/", ["me:hunter2", "hunter2"]),
        ('String token = "~{other}"  String name = "opensesame"', []),
        ("command {curl https://~{me}:~{pw}@example.org/?token=abcd~{rest}&key=${key}}", []),
    ],
)
def test_the_secrets_written_into_a_program(program, found):
    assert masking.credentials_in(program) == found
