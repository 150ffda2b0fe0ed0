import io
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cluster import until
from support.recorded_run import EXIT_1, RecordedRun

from hpcwdl.cli.log_printer import LogPrinter
from hpcwdl.errors import BadInput
from hpcwdl.report.logs import LogPaths, LogPiece, follow_logs, read_logs


def test_logs_of_a_failed_run(hpcwdl, failed):
    assert hpcwdl("logs", "run", "-n", 1).stdout == (
        "==> wf.align[3] stdout <==\nsample 3, attempt 1\n\n"
        "==> wf.align[3] stderr <==\ns3.fq is truncated (as submitted)\n"
    )
    assert hpcwdl("logs", "run", "align[0]", "--stdout").stdout == "sample 0, attempt 1\n"
    assert hpcwdl("logs", "run", "0", "--stdout", "--attempt", 0).stdout == "sample 0, attempt 0\n"
    assert "\x1b" not in hpcwdl("logs", "run", "wf.align[1]").stdout
    assert hpcwdl("logs", "run", "wf.align[1]", "--stderr").stdout == "[bold]x[/red] \x1b]0;title\a\x1b[2J\n"
    assert "attempt 1" in hpcwdl("logs", "run", "4", "--follow").stdout


def test_follow_goes_through_a_retry_to_the_end(hpcwdl, one_task, tmp_path):
    command = f"""echo "try $HPCWDL_ATTEMPT"; until [ -e '{tmp_path}/go' ]; do sleep 0.05; done
        echo bye; [ "$HPCWDL_ATTEMPT" = 1 ]"""
    hpcwdl("submit", one_task(command, "requirements { max_retries: 1 }"), "--dir", "run")
    try:
        follower = hpcwdl.popen("logs", "run", "--follow", "--stdout")
        assert follower.stdout.readline() == "try 0\n"
    finally:
        (tmp_path / "go").touch()
    assert follower.stdout.read() == "bye\ntry 1\nbye\n"
    assert follower.wait() == 0
    hpcwdl("wait", "run")


def test_follow_waits_for_a_shard_to_start(tmp_path, monkeypatch):
    recorded = RecordedRun(tmp_path / "run").add("wf.a", [0], stderr="first")
    later = [2, 1]
    monkeypatch.setattr("time.sleep", lambda _: recorded.add("wf.a", [later.pop()], stderr="shard {i}"))
    assert [piece.content for piece in follow_logs(recorded.folder, "2")] == [b"shard 2"]


@pytest.fixture
def run(tmp_path):
    recorded = RecordedRun(tmp_path / "run").add("wf.index", [()], stderr="indexed")
    recorded.add("wf.sub.align", [(0, 1), (1, 0), (1, 12345)], stderr="aligned {i}")
    for attempt in range(11):
        recorded.add(
            "wf.sort", [1], failure=EXIT_1, attempt=attempt, final=attempt == 10, stderr=f"try {attempt}"
        )
    return recorded.add("wf.sort", [0, 11], stderr="sorted {i}").end("failed")


@pytest.mark.parametrize(
    ("key", "attempt", "text"),
    [
        (None, None, "try 10"),
        ("sort", None, "try 10"),
        ("wf.sort[1]", None, "try 10"),
        ("wf.sort[1]", 2, "try 2"),
        ("11", None, "sorted 11"),
        ("index", None, "indexed"),
        ("wf.sub[1].align[12345]", None, "aligned 12345"),
        ("align[0]", None, "aligned 1"),
    ],
)
def test_which_log_a_key_means(run, key, attempt, text):
    assert b"".join(piece.content for piece in read_logs(run.logs(key, attempt))).decode() == text


@pytest.mark.parametrize(
    ("key", "attempt", "message"),
    [
        ("algn[0]", None, "did you mean 'align'"),
        ("wf.sort[2]", None, "no shard"),
        ("wf.sort[0]", 1, "no attempt 1, only 0"),
        ("../../run.json[0]", None, "no call"),
    ],
)
def test_a_wrong_key_is_explained(run, key, attempt, message):
    with pytest.raises(BadInput, match=message):
        run.logs(key, attempt)


def test_finding_a_log_reads_no_history(run, monkeypatch):
    monkeypatch.setattr("hpcwdl.store.history.History.__init__", None)
    assert run.logs("1", 2).stderr.endswith("/1.try3/stderr")
    assert run.logs("0").key == "wf.sort[0]"


def test_a_whole_key_needs_no_record_of_the_run(run, monkeypatch):
    monkeypatch.setattr("hpcwdl.store.ledger.read_entries", None)
    assert run.logs("wf.sort[1]").stderr.endswith("/1.try11/stderr")


@given(st.text("a\n", max_size=12), st.integers(0, 5))
def test_tail_gives_the_last_lines(tmp_path_factory, text, count):
    path = tmp_path_factory.getbasetemp() / "tailed"
    path.write_text(text)
    pieces = read_logs(LogPaths("k", str(path), ""), ["stdout"], count)
    expected = text.splitlines(keepends=True)[-count:] if count else []
    assert b"".join(piece.content for piece in pieces).decode() == "".join(expected)


@given(st.integers(0, 40))
def test_where_a_log_is_cut_does_not_show(cut):
    content = "é\x1b[31mred\x1b[0m\r\n10%\r90%\n\x1b[2J".encode() + b"\xff"
    output = io.StringIO()
    printer = LogPrinter(output)
    for part in (content[:cut], content[cut:]):
        printer.print(LogPiece(LogPaths("k", "", ""), "stdout", part))
    printer.close()
    assert output.getvalue() == "==> k stdout <==\néred\n10%\n90%\n\\x1b[2J\\xff\n"


def test_follow_waits_for_a_started_shard_that_has_no_logs_yet(hpcwdl, one_task, tmp_path):
    command = f"echo early; until [ -e '{tmp_path}/go' ]; do sleep 0.05; done"
    hpcwdl("submit", one_task(command), "--dir", "run")
    folder = tmp_path / "run/calls/t/0"
    try:
        until(lambda: (folder / "stdout").exists() and (folder / "stdout").read_text(), "the command")
        (folder / "work").rename(folder / "hidden")
        follower = hpcwdl.popen("logs", "run", "--follow", "--stdout")
        time.sleep(1)
        (folder / "hidden").rename(folder / "work")
        assert follower.stdout.readline() == "early\n"
    finally:
        (tmp_path / "go").touch()
