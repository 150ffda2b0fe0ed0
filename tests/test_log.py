from hpcwdl import log


def test_the_log_is_bounded_and_keeps_the_newest_lines(tmp_path):
    with log.writing(str(tmp_path / "engine.log"), "test"):
        log.allow()
        for number in range(6000):
            log.note(f"{number} {'x' * 900}")
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes.keys() == {"engine.log", "engine.log.1"}
    assert max(sizes.values()) < 1.5 * log.MOST_BYTES
    assert any(" 5999 x" in path.read_text() for path in tmp_path.iterdir())


def test_a_process_that_may_only_look_writes_nothing(tmp_path):
    with log.writing(str(tmp_path / "engine.log"), "test"):
        log.note("asked")
        log.flush()
    assert not list(tmp_path.iterdir())


def test_an_error_that_is_put_up_with_is_one_line(tmp_path):
    with log.writing(str(tmp_path / "engine.log"), "test"), log.tolerating("save", OSError):
        log.allow()
        raise OSError("no room\nat all")
    [line] = (tmp_path / "engine.log").read_text().splitlines()
    assert line.endswith("could not save: no room at all")
