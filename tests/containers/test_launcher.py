"""What holds alike on the host and in a container, then what is particular to the host."""

import os
import subprocess
import sys
import time
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from hpcwdl.containers import leftovers
from hpcwdl.errors import ErrorType, ShardError

MIB = 2**20


def running(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in " ".join(p.info["cmdline"] or ())]


def test_arguments_and_variables_stay_text(element):
    text = "a 'b' \"c\" $HOME `id` \\n\nnew é *"
    argv = ["sh", "-c", 'printf "%s|%s|%s|%s" "$1" "$2" "$TEXT" "$TASK_INDEX"', "sh", text, ""]
    assert element(argv, env={"TEXT": text}).out == f"{text}||{text}|0"
    assert element.says('echo "${TEXT-unset} $TASK_INDEX"') == "unset 1"
    assert {"my.name=1", "UID=x"} <= set(element.says(["env"], env={"my.name": "1", "UID": "x"}).splitlines())


@pytest.mark.parametrize("options", [{"env": {"A=B": ""}}, {"env": {"A": "\0"}}, {"stdin": "/missing/file"}])
def test_what_cannot_be_passed_is_an_input_error(element, options):
    with pytest.raises(ShardError) as raised:
        element("true", **options)
    assert raised.value.error_type is ErrorType.INPUT


def test_exit_codes(element):
    assert [element(f"exit {code}").code for code in (0, 3, 127, 255)] == [0, 3, 127, 255]
    assert [element(script).code for script in ("kill -9 $$", "kill 0; sleep 5", "true")] == [137, 143, 0]
    missing = element(["no-such-program"])
    assert (missing.code, "no-such-program" in missing.err) == (127, True)


def test_a_broken_pipe_ends_a_writer_quietly(element):
    result = element(["bash", "-c", 'yes | head -1; echo "${PIPESTATUS[0]}"'])
    assert (result.out, result.err) == ("y\n141\n", "")


def test_streams(element, tmp_path):
    (tmp_path / "in").write_text("from outside\n")
    with element.shard():
        assert element.execute("cat; pwd").out == f"{element.folder.work}\n"
        both = element.execute("cat; echo e >&2", stdin=str(tmp_path / "in"), stderr=element.folder.stdout)
        assert both.out == f"{element.folder.work}\nfrom outside\ne\n"
        element.execute("echo far", stdout=str(tmp_path / "out"))
    assert (tmp_path / "out").read_text() == "far\n"


def test_tmpdir_is_private_fresh_and_removed(element):
    for _ in range(2):
        script = 'cd "$TMPDIR"; ls -A; stat -c %a .; mkdir -p a/b; touch a/b/c; chmod 500 a/b; chmod 0 a; pwd'
        assert element.says(script) == f"700\n{element.tmpdir}"
        assert element.tmpdir.startswith(str(element.scratch))
        assert not os.path.exists(element.tmpdir)
    element.launcher.close()
    assert os.listdir(element.scratch) == []


def test_nothing_outlives_its_shard(element):
    marker = uuid4().hex
    script = f"sh -c 'sleep 60; : {marker}' & (setsid sh -c 'touch up; sleep 60; : {marker}' &)"
    element.says(script + "; until [ -e up ]; do sleep 0.01; done")
    assert running(marker) == []


def test_memory_of_the_whole_tree_and_cpu_time(element):
    hold = "dd if=/dev/zero bs=60M count=1 2>/dev/null | sleep 1.2"
    assert 115 * MIB < element(f"{hold} & {hold}; wait").finished.peak_memory < 160 * MIB
    busy = element("i=0; while [ $i -lt 100000 ]; do i=$((i + 1)); done").finished
    idle = element("true").finished
    assert busy.cpu_seconds > 0.03 > idle.cpu_seconds
    assert idle.peak_memory < 10 * MIB


@pytest.mark.parametrize(("trap", "code"), [("trap 'exit 7' TERM", 7), ("trap '' TERM", 137), (":", 143)])
def test_interrupt(element, trap, code):
    with element.shard(), element.when_started(element.launcher.interrupt):
        assert element.execute(f"{trap}; sleep 60 & touch started; wait").code == code
        assert element.execute("echo ran").out == ""
    assert element.says("echo next") == "next"


KILLED_ELEMENT = """
import os, sys
from hpcwdl.attempt import Command
from hpcwdl.containers.launcher import *
from hpcwdl.model import *
from hpcwdl.store.folder import *
root, scratch, image, script = sys.argv[1:]
os.makedirs((folder := ShardFolder(root + "/calls/c/0")).work)
launcher = Launcher(RunFolder(root), NodeSettings(scratch=scratch), False)
with launcher.shard(folder, {}):
    image = Image(image, image) if image else None
    launcher.execute(Command(["sh", "-c", script], folder.stdout, folder.stderr, image=image))
"""


def test_a_killed_element_takes_its_command_along_and_its_scratch_is_swept(element, tmp_path):
    image = element.image.path if element.image else ""
    argv = [
        sys.executable,
        "-c",
        KILLED_ELEMENT,
        tmp_path / "run",
        element.scratch,
        image,
        "touch up; sleep 60",
    ]
    with psutil.Popen(argv) as doomed:
        while not (tmp_path / "run/calls/c/0/work/up").exists():
            assert doomed.poll() is None
            time.sleep(0.02)
        element.says("true")
        element.launcher.close()
        (left,) = element.scratch.iterdir()
        family = doomed.children(recursive=True)
        doomed.kill()
    _, alive = psutil.wait_procs(family, timeout=10)
    assert [process.name() for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    element.says("true")
    assert not left.exists()


def test_scratch_setting(make_element, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_DISK", str(tmp_path))
    monkeypatch.setenv("TMPDIR", "/only/on/the/login/node")
    assert make_element(scratch="$LOCAL_DISK/x").says("echo $TMPDIR").startswith(f"{tmp_path}/x/")
    assert make_element(scratch="$NOT_SET_HERE").says("echo $TMPDIR").startswith("/tmp/.hpcwdl-")
    (tmp_path / "file").touch()
    with pytest.raises(ShardError, match="scratch"):
        make_element(scratch=f"{tmp_path}/file/x")("true")


MODULE = """module() {
    [ "$2" != missing ] || { echo "ERROR: unknown module" >&2; return 1; }
    echo loading; export LOADED="${LOADED-}[$2]"
}"""


def test_setup_then_modules(make_element):
    element = make_element(setup=f"set -u; cd /; echo noise; export SITE=1\n{MODULE}", modules=("site",))
    result = element('echo "$SITE $LOADED $PWD"', modules=["a b; $(touch x)"])
    assert (result.out, result.err) == (f"1 [site][a b; $(touch x)] {element.folder.work}\n", "")
    assert element("exit 1").code == 1
    with pytest.raises(ShardError, match="cannot load the module missing: ERROR: unknown module"):
        element("true", modules=["missing"])


def test_the_module_function_is_found_where_it_was_not_exported(make_element, tmp_path, monkeypatch):
    (tmp_path / "init").mkdir()
    (tmp_path / "init/bash").write_text(MODULE)
    monkeypatch.setenv("MODULESHOME", str(tmp_path))
    assert make_element().says('echo "$LOADED"', modules=["bwa/0.7"]) == "[bwa/0.7]"


@pytest.mark.parametrize(
    "setup", ["echo why >&2; false", "echo why; exit 0", "trap : EXIT; echo why; exit 200"]
)
def test_a_failed_setup_is_not_the_commands_failure(make_element, setup):
    with pytest.raises(ShardError, match="set-up script failed: why"):
        make_element(setup=setup)("true")


def test_importing_the_launcher_is_light():
    code = "import sys, hpcwdl.containers.apptainer, hpcwdl.containers.launcher; print(*sys.modules)"
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    loaded = subprocess.check_output([sys.executable, "-S", "-c", code], env={"PYTHONPATH": path}, text=True)
    assert not {"psutil", "fsspec", "logging", "pathlib", "shutil"} & set(loaded.split())


def test_a_commands_own_path_decides_which_program_runs(make_element, tmp_path):
    element, program = make_element(), tmp_path / "echo"
    program.write_text("#!/bin/sh\necho own")
    program.chmod(0o700)
    assert element.says(["echo", "usual"]) == "usual"
    assert element.says(["echo", "usual"], env={"PATH": str(tmp_path)}) == "own"


def test_writing_to_the_streams_by_name_adds_to_the_logs(element):
    result = element("echo 1; echo 2 >/dev/stdout; echo 3 | tee /dev/stderr; echo 4 >&2; echo 5 >/dev/stderr")
    assert (result.out, result.err) == ("1\n2\n3\n", "3\n4\n5\n")


def test_much_output_arrives_whole(element):
    assert element("seq 500000; seq 500000 >&2").out.split() == list(map(str, range(1, 500001)))


def test_a_log_that_cannot_be_written_fails_the_shard(element):
    with pytest.raises(ShardError, match="cannot write /dev/full: No space"):
        element("echo lost", stdout="/dev/full")


@pytest.mark.parametrize("reader", ["sleep 0.6; cat >out", "exec >out 2>&-; sleep 0.6; cat"])
def test_a_process_substitution_is_finished(element, monkeypatch, reader):
    monkeypatch.setattr(leftovers, "BACKGROUND_IDLE_SECONDS", 0.1)
    element.says(["bash", "-c", f"seq 3 | tee >({reader}) >/dev/null"])
    assert Path(element.folder.work, "out").read_text() == "1\n2\n3\n"


@pytest.mark.parametrize(
    "daemon", ["sleep 60", "while :; do echo; done", "sleep 60 | cat", "echo | sleep 60"]
)
def test_a_daemon_holds_a_shard_up_only_briefly(element, monkeypatch, daemon):
    for name in ("READER_IDLE_SECONDS", "BACKGROUND_IDLE_SECONDS", "BACKGROUND_SECONDS"):
        monkeypatch.setattr(leftovers, name, 0.3)
    began = time.monotonic()
    assert element(["bash", "-c", f"{daemon} & exit 3"]).code == 3
    assert time.monotonic() - began < 10


@pytest.mark.parametrize("through_link", [False, True])
def test_a_script_knows_its_working_folder_by_the_runs_own_path(make_element, tmp_path, through_link):
    element = make_element()
    if through_link:
        (tmp_path / "real").mkdir()
        Path(element.run.path).parent.symlink_to(tmp_path / "real")
    with element.shard():
        Path(element.folder.command).write_text("printenv PWD")
        assert element.execute(["bash", element.folder.command]).out == f"{element.folder.work}\n"
