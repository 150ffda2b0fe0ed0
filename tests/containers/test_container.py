"""What a command sees in a real container, and when containers are shared."""

import os
import pty
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support.images import build_sif, make_root
from support.needs import require_for_other_users

from hpcwdl.attempt import Mount
from hpcwdl.containers.images import ImageStore
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.site.settings import ContainersTable


def write(path, text="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return str(path)


def cat(element, *paths, reads=None):
    return element.says(["cat", *map(str, paths)], reads=[str(path) for path in reads or paths])


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tmp_path / "people/me"
    write(folder / ".ssh/key", "secret")
    write(folder / ".netrc", "secret")
    write(folder / "diary.txt", "secret")
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.fixture
def in_tmp():
    """Makes files directly in /tmp."""
    made = []

    def make(suffix=""):
        descriptor, path = tempfile.mkstemp(suffix, dir="/tmp")
        os.write(descriptor, b"t")
        os.close(descriptor)
        made.append(path)
        return path

    yield make
    for path in made:
        os.unlink(path)


def test_shards_share_a_container_but_not_their_temporary_files(contained):
    first = contained.container()
    places = '/tmp/x /var/tmp/x "$HOME/.x"'
    with contained.shard():
        assert contained.execute(f"mkdir {places} && touch ~/.x/f && chmod 500 ~/.x").code == 0
        assert contained.execute(f"ls -d {places}").code == 0
    assert contained(f"ls -d {places}").out == ""
    contained.says("true", call="another")
    assert contained.container() == first
    for spoil in ("touch /dev/shm/x", "chmod 500 ~"):
        contained.says(spoil)
        assert contained.says("ls -A /dev/shm; touch ~/y; stat -c %A ~ | cut -c3") == "w"


def test_the_users_home_and_environment_stay_out(make_element, sif, home, monkeypatch):
    for name in ("MINE", "APPTAINERENV_LEAK", "SINGULARITYENV_LEAK", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("APPTAINER_BIND", str(home))
    monkeypatch.chdir(home)
    assert "secret" not in make_element(sif)(f"env; cat {home}/diary.txt ~/diary.txt").out


def test_gpus_are_passed_when_granted(make_element, sif, monkeypatch, tmp_path, apptainer):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    recorder = write(tmp_path / "recorder", f'#!/bin/sh\necho "$@" >{tmp_path}/argv\nexec {apptainer} "$@"')
    os.chmod(recorder, 0o755)
    assert make_element(sif, gpus=True, runtime=recorder).says("echo $CUDA_VISIBLE_DEVICES") == "2,3"
    assert " --nv " in (tmp_path / "argv").read_text()


def test_site_options_and_binds(make_element, sif, tmp_path):
    write(tmp_path / "refs/a")
    binds = (f"{tmp_path}/refs:/refs:ro", f"{tmp_path}/refs")
    element = make_element(sif, container_options=("--env", "SITE=1"), binds=binds)
    assert element.says(f"echo $SITE; cat /refs/a; ! touch /refs/b && touch {tmp_path}/refs/c") == "1\nx"


def test_a_writable_image_is_not_shared(make_element, sif):
    element = make_element(sif, container_options=("--writable-tmpfs",))
    element.says("touch /opt/installed")
    assert element("ls /opt/installed").code == 1


def test_a_container_whose_shell_is_not_its_first_process_is_not_shared(
    make_element, sif, apptainer, tmp_path
):
    wrapper = write(tmp_path / "wrapper", f'#!/bin/bash\nexec {apptainer} "${{@/--no-init/--cleanenv}}"')
    os.chmod(wrapper, 0o755)
    element = make_element(sif, runtime=wrapper)
    assert element.says("sleep 60 & echo $PPID") != "1"
    assert "sleep" not in element.says(["ps", "-o", "comm"])


def test_only_this_calls_folder_is_writable(contained, tmp_path):
    data = write(tmp_path / "data/in.txt")
    earlier = write(Path(contained.run.calls) / "earlier/0/out")
    for path in (data, data + ".new", earlier, contained.run.outputs):
        assert "Read-only" in contained(["touch", path], reads=[data, earlier]).err
    contained.says("touch here")


def test_links_resolve_and_siblings_show(contained, tmp_path):
    write(tmp_path / "store/1", "a")
    write(tmp_path / "indexes/1", "b")
    link(tmp_path / "hop/1", "../store/1")
    link(tmp_path / "refs/v1/ref.fa", tmp_path / "hop/1")
    link(tmp_path / "refs/v1/ref.fa.fai", "../../indexes/1")
    write(tmp_path / "refs/v1/notes", "c")
    current = Path(link(tmp_path / "a, b:/current", "../refs/v1"))
    seen = cat(
        contained, current / "ref.fa", current / "ref.fa.fai", current / "notes", reads=[current / "ref.fa"]
    )
    assert seen == "abc"


def test_linked_siblings_among_the_runs_downloads_resolve(contained, tmp_path):
    bam = link(Path(contained.run.downloads, "job/x.bam"), write(tmp_path / "one/x", "a"))
    index = link(Path(bam + ".bai"), write(tmp_path / "two/x", "b"))
    assert cat(contained, bam, index, reads=[bam]) == "ab"


def test_links_inside_a_directory_resolve(contained, tmp_path):
    link(tmp_path / "far/dir/deeper", write(tmp_path / "farther/f", "deep"))
    link(tmp_path / "in/set/sub/dir", tmp_path / "far/dir")
    link(tmp_path / "in/set/loop", "loop")
    link(tmp_path / "in/set/up", "..")
    link(tmp_path / "in/set/dangling", "/missing/file")
    assert cat(contained, tmp_path / "in/set/sub/dir/deeper", reads=[tmp_path / "in/set"]) == "deep"


def test_an_input_in_the_home_brings_only_its_companions(contained, home, tmp_path):
    fasta, index = write(home / "ref.fa", "a"), write(home / "ref.dict", "b")
    write(tmp_path / "disk/shared/reads", "c")
    link(tmp_path / "disk/project/reads", "../shared/reads")
    link(home / "project", tmp_path / "disk/project")
    reads = [fasta, f"{home}/project/reads"]
    assert cat(contained, fasta, index, reads[1], reads=reads) == "abc"
    assert contained.says(["ls", "-A", str(home)], reads=reads).split() == [
        "project",
        "ref.dict",
        "ref.fa",
        "shared",
    ]


def test_many_inputs_in_the_home_leave_its_dot_files_hidden(contained, home):
    reads = [write(home / f"s{n}.fq") for n in range(300)] + [write(home / ".data/f")]
    assert cat(contained, *reads) == "x" * 301
    assert contained(f"cat {home}/.ssh/key {home}/.netrc", reads=reads).out == ""
    assert int(contained.says("wc -l </proc/mounts")) < 100
    assert cat(contained, home / ".netrc") == "secret"


@pytest.mark.parametrize("count", [1, 200])
def test_inputs_in_tmp_leave_it_writable_and_private(contained, in_tmp, count):
    reads, other = [in_tmp() for _ in range(count)], in_tmp()
    assert cat(contained, *reads) == "t" * count
    contained.says(f"touch /tmp/new && ! touch {reads[0]} && [ ! -e {other} ]", reads=reads)
    assert int(contained.says("wc -l </proc/mounts")) < 100
    contained(f"rm -f {reads[0]}")
    assert cat(contained, other, reads[0]) == "tt"


def test_the_images_own_folders_are_never_hidden(contained):
    reads = ["/etc/os-release", shutil.which("ldd"), "/"]
    script = "cat /etc/of-the-image /usr/of-the-image /opt/of-the-image && /usr/bin/env cat /etc/os-release"
    assert (
        contained.says(script, reads=reads) == ("image\n" * 3 + Path("/etc/os-release").read_text()).strip()
    )


def test_thousands_of_folders_need_a_few_binds(contained, tmp_path):
    reads = [write(tmp_path / f"data/batch{n % 40}/s{n}/reads.fq") for n in range(2000)]
    bare = int(contained.says("wc -l </proc/mounts"))
    assert contained.says(f"cat {tmp_path}/data/*/*/* | wc -c", reads=reads) == "2000"
    assert int(contained.says("wc -l </proc/mounts", reads=reads)) == bare + 1


@pytest.mark.parametrize(("samples", "containers", "other"), [(3, 3, "hidden"), (20, 1, "seen")])
def test_what_a_shard_sees_follows_from_its_own_inputs(contained, tmp_path, samples, containers, other):
    reads = [write(tmp_path / f"data/s{n}/fastq/r.fq") for n in range(samples)]
    extra = write(tmp_path / "data/extra/mask.bed")
    script = f"cut -d' ' -f22 /proc/1/stat; [ -e {extra} ] && echo seen || echo hidden"
    said = [contained.says(script, reads=[path]).split() for path in reads]
    assert (len({started for started, _ in said}), {word for _, word in said}) == (containers, {other})
    assert contained.says(script).split()[1] == "hidden"


def test_scratch_and_inputs_in_shared_memory(make_element, sif):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        element = make_element(sif, scratch=folder)
        data = write(Path(folder, "data/f"))
        assert cat(element, data) == "x"
        assert "Read-only" in element(["touch", data], reads=[data]).err
        first = element.container()
        element.says('touch "$TMPDIR/f" /tmp/f')
        assert element.container() == first
        element.launcher.close()


def test_mounts(contained, tmp_path):
    write(tmp_path / "set/a", "a")
    link(tmp_path / "set/far", write(tmp_path / "far/f", "f"))
    for name in ("data1", "out"):
        (tmp_path / name).mkdir()
    mounts = [
        Mount(str(tmp_path / "out"), "/data1/input/set/out", writable=True),
        Mount(write(tmp_path / "one", "1"), "/data1/input/set/x/one, two:"),
        Mount(str(tmp_path / "set"), "/data1/input/set"),
        Mount(str(tmp_path / "data1"), "/data1/", writable=True),
        Mount(write(tmp_path / "two", "2"), "/tmp/in"),
    ]
    script = "cat a far x/* /tmp/in | tee out/o /data1/made; ! touch a && ! touch new && ! touch /tmp/in"
    assert contained.says(script, mounts=mounts, workdir="/data1/input/set") == "af12"
    assert (tmp_path / "out/o").read_text() == "af12"
    assert sorted(os.listdir(tmp_path / "set")) == ["a", "far"]
    assert os.listdir(tmp_path / "data1") == ["made"]
    assert contained("ls /data1").code != 0


@pytest.mark.parametrize("writable", [True, False])
def test_a_mount_may_lie_over_the_run_folder(contained, tmp_path, writable):
    write(tmp_path / "volume/a")
    mount = Mount(str(tmp_path / "volume"), "/" + tmp_path.parts[1], writable)
    assert contained.says('cat a; touch "$TMPDIR/t"', mounts=[mount], workdir=mount.target) == "x"
    assert os.listdir(tmp_path / "volume") == ["a"]


def test_a_missing_workdir_is_made(contained):
    assert contained.says("touch f; pwd", workdir="/not/there") == "/not/there"


def test_the_images_variables_and_workdir_are_kept(make_element, registry, tmp_path):
    name, _ = registry.push("settled:1", env=["PATH=/tool/bin:/bin", "TOOL=a b"], workdir="/opt")
    settings = ContainersTable(cache=str(tmp_path / "cache"), pull_options=["--no-https"])
    element = make_element(ImageStore(settings, os.environ, print).obtain((name,)).path)
    assert element.says('echo "$TOOL $PWD ${PATH%%:*}"') == "a b /opt /tool/bin"
    assert element.says('echo "$TOOL"', env={"TOOL": "mine"}) == "mine"


def test_a_sandbox_with_only_sh(make_element, apptainer, tmp_path):
    element = make_element(make_root(tmp_path / "sandbox", programs=()))
    with element.shard():
        script = write(Path(element.folder.command), "echo fine")
        assert element.execute(["bash", script]).out == "fine\n"


@pytest.mark.parametrize("shell", ["bash", "dash"])
def test_other_programs_as_sh(make_element, apptainer, tmp_path, shell):
    root = make_root(tmp_path / "sandbox", programs=(shell,), shell=False)
    (root / "bin/sh").symlink_to(shell)
    element = make_element(root)
    first = element.container()
    assert element("sleep 60 & exit 3", env={"UID": "x"}).code == 3
    assert "sleep" not in element.says(["ps", "-o", "comm"])
    assert element("i=0; while [ $i -lt 50000 ]; do i=$((i + 1)); done").finished.cpu_seconds > 0.01
    assert element.container() == first
    assert element.says("pwd", workdir="/not/there") == "/not/there"


def test_an_image_with_no_shell(make_element, apptainer, tmp_path):
    element = make_element(build_sif(tmp_path / "bare.sif", programs=(), shell=False))
    assert "TEXT=$(id) 'a', \"b\"" in element.says(["env"], env={"TEXT": "$(id) 'a', \"b\""}).splitlines()
    assert element.says(["echo", "$HOME", "`id`"]) == "$HOME `id`"
    assert element.says(["pwd"], workdir="/not/there") == "/not/there"
    assert element(["busybox", "awk", "BEGIN { exit 255 }"]).code == 255
    with pytest.raises(ShardError, match="no-such-program"):
        element(["no-such-program"])


def test_a_container_that_cannot_start(make_element, apptainer, sif, tmp_path):
    for element, words in (
        (make_element(write(tmp_path / "broken.sif", "not an image")), "image format not recognized"),
        (make_element(sif, binds=("/missing/folder",)), "/missing/folder"),
        (make_element(sif, container_options=("--nonsense",)), "unknown flag: --nonsense"),
        (make_element(sif, runtime="/missing/apptainer"), "containers.runtime"),
    ):
        with pytest.raises(ShardError, match=words) as raised:
            element("true")
        assert raised.value.error_type is ErrorType.CONTAINER


def kill_container():
    for process in psutil.Process().children(recursive=True):
        if "hpcwdl_line" in " ".join(process.cmdline()):
            process.kill()
            psutil.wait_procs([process], timeout=5)
            return


def test_a_killed_container_gives_137_and_is_replaced(contained):
    with contained.shard(), contained.when_started(kill_container):
        assert contained.execute("touch started; sleep 60").code == 137
    contained.says("true")
    kill_container()
    assert contained.says("echo again") == "again"


DRIVER = """
import os, sys
import ctypes, psutil, shutil
from hpcwdl.attempt import Command
from hpcwdl.containers import apptainer
from hpcwdl.containers.launcher import Launcher
from hpcwdl.model import *
from hpcwdl.store.folder import *
root, image, mode, *argv = sys.argv[1:]
if mode == "nobody":
    os.setgroups([]); os.setgid(65534); os.setuid(65534)
os.makedirs(root + "/run")
os.makedirs((folder := ShardFolder(root + "/debug")).work)
launcher = Launcher(RunFolder(root + "/run"), NodeSettings(scratch=root + "/scratch"), False)
with launcher.shard(folder, {"TASK_INDEX": "5"}):
    command = Command(argv, folder.stdout, folder.stderr, image=Image(image, image))
    code = launcher.execute(command, interactive=mode == "terminal").exit_code
launcher.close()
sys.exit(code)
"""


def test_a_shell_on_the_terminal(sif, tmp_path):
    ours, theirs = pty.openpty()
    os.write(ours, b'[ -t 0 ] && echo "$TASK_INDEX" >typed; exit 4\n')
    argv = [sys.executable, "-c", DRIVER, tmp_path, sif, "terminal", "bash", "--norc"]
    assert subprocess.run(argv, stdin=theirs, stdout=theirs, stderr=theirs).returncode == 4
    assert (tmp_path / "debug/work/typed").read_text() == "5\n"
    os.close(ours)
    os.close(theirs)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user; the rest ran as one")
def test_an_ordinary_user_needs_no_settings(sif):
    require_for_other_users("apptainer")
    with tempfile.TemporaryDirectory(dir="/tmp", suffix="a,b:c") as root:
        os.chown(root, 65534, 65534)
        script = 'id -u; mkdir -p "$TMPDIR/a/b" /tmp/a/b; chmod 0 "$TMPDIR/a" /tmp/a'
        argv = [sys.executable, "-c", DRIVER, root, shutil.copy(sif, root), "nobody", "sh", "-c", script]
        subprocess.run(argv, check=True, cwd=root, env={**os.environ, "HOME": root})
        assert Path(root, "debug/stdout").read_text() == "65534\n"
        assert os.listdir(f"{root}/scratch") == []
