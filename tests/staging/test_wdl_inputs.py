"""A WDL command may do what it likes with its inputs, and the originals stay as they were."""

import gzip
import json
import os
import subprocess
from pathlib import Path

import pytest

# A program whose text hpcwdl cannot see. Like many, it carries on after a refused write.
UNSEEN = "eval $(echo '{}' | tr _ ' ' | tr @ '>' | sed s/X//g)"


def unseen(text):
    return "F=~{f}; " + UNSEEN.format("X".join(text.replace(" ", "_").replace(">", "@")))


def test_commands_that_change_an_input(tasks):
    file = tasks.put("ref.fa")
    tasks.put("ref.fa.fai", "stale\n")
    size = file.stat().st_size
    expected = {
        "mv ~{f} r; echo x >> r; wc -c < r": str(size + 2),
        "rm ~{f} ~{f}.fai && echo gone": "gone",
        "gzip ~{f} && gzip -dc ~{f}.gz | wc -c": str(size),
        "ln ~{f} r && wc -c < r": str(size),
        "sed -i 1s/c/d/ ~{f} && head -1 ~{f}": ">d",
        "echo x >> ~{f} && tail -1 ~{f}": "x",
        "samtools faidx ~{f} && cut -f1 ~{f}.fai": "c",
        "bwa index ~{f} && test -s ~{f}.bwt && echo indexed": "indexed",
        "chmod 700 ~{f} && stat -c '%a %s' ~{f}": f"700 {size}",
        "stat -c %s ~{f}": str(size),
        "cp -r ~{f} r; echo x >> r; tar cf t ~{f}; tar xOf t | wc -c": str(size),
    }
    assert tasks.each(list(expected), file) == list(expected.values())
    assert set(tasks.tries()) == {1}


def test_unpacking_beside_an_unpacked_copy(tasks):
    tasks.put("a.txt", "old")
    packed = tasks.put("a.txt.gz", gzip.compress(b"new\n" + os.urandom(2 << 20)))
    commands = ["gunzip ~{f}; f=~{f}; head -1 ${f%.gz}", "f=~{f}; gzip -dc $f > ${f%.gz}; head -1 ${f%.gz}"]
    text = "".join(tasks.task(f"t{n}", command) for n, command in enumerate(commands))
    text += "workflow w { input { File f } call t0 { f } call t1 { f }"
    text += " output { Array[String] s = [t0.said, t1.said] } }"
    assert tasks.submit(text, f"f={packed}") == {"s": ["new", "new"]}


def test_a_large_input_that_is_only_read_is_not_copied(tasks):
    file = tasks.put("reads.fa")
    inode = str(file.stat().st_ino)
    commands = [
        "gzip -c ~{f} > a.gz; gunzip a.gz; echo ~{f} >> list; stat -L -c %i ~{f}",
        "mv ~{f} r; stat -L -c %i r",
        "samtools faidx ~{f}; stat -L -c %i ~{f}",
        "stat -c %i ~{f}",
    ]
    assert tasks.each(commands, file) == [inode] * 4


@pytest.mark.parametrize("change", ["echo x >> $F", "gzip $F && gunzip $F.gz && echo x >> $F"])
def test_a_change_that_the_text_hides_costs_the_call_one_more_try(tasks, change):
    command = 'test ! -e ran -a ! -e "$TMPDIR/ran" || exit 9; touch ran "$TMPDIR/ran"'
    command += f"\n{unseen(change)}\ntail -1 $F"
    workflow = "workflow w { input { File f } scatter (i in range(3)) { call t { f } }"
    workflow += " output { Array[String] s = t.said } }"
    assert tasks.submit(tasks.task("t", command) + workflow, f"f={tasks.put('a.fa')}") == {"s": ["x"] * 3}
    assert tasks.tries() == [2, 1, 1]
    assert [path.name for path in tasks.run.glob("calls/*/*/inputs/*/*") if not path.is_symlink()] == [
        "a.fa"
    ] * 3


@pytest.mark.parametrize("others", [0, 30])
def test_a_hidden_change_in_a_folder_beside_an_input_spares_the_original(tasks, others):
    for name in ("part", "precious", *map(str, range(others))):
        tasks.put(f"index/{name}", "old")
    change = "cd $(dirname $F); rm index/precious; echo new > index/part; cat index/part"
    assert tasks.submit(tasks.task("t", unseen(change)), f"f={tasks.put('a.fa')}") == {"said": "new"}


@pytest.mark.parametrize(("others", "inner"), [(300, "deep/"), (2100, "")])
def test_a_hidden_change_in_a_large_folder_beside_an_input_fails_the_shard(on_host, others, inner):
    for name in (f"{inner}part", *map(str, range(others))):
        on_host.put(f"index/{name}", "old")
    text = on_host.task("t", unseen(f"cd $(dirname $F); mv index/{inner}part index/{inner}moved"))
    (error,) = on_host.submit(text, f"f={on_host.put('a.fa')}", check=1).values()
    assert f"index/{inner}part was moved or removed" in error["reason"]


def test_a_small_folder_beside_a_copied_input_is_copied_too(on_host):
    on_host.put("index/part", "old")
    text = on_host.task("t", unseen("cd $(dirname $F); echo new >> index/part; cat index/part"))
    site = '[tasks.t]\ninputs = "copy"'
    assert on_host.submit(text, f"f={on_host.put('a.fa')}", site=site) == {"said": "oldnew"}


def test_a_refused_write_to_a_relative_name_gets_another_try(contained):
    contained.put("big.fa")
    contained.put("n.txt", "old")
    text = contained.task("t", unseen("cd $F; echo new > n.txt; cat n.txt"), "Directory f")
    assert contained.submit(text, f"f={contained.data}") == {"said": "new"}


def test_a_script_that_looks_through_links_stays_in_the_shards_folder(on_host):
    script = on_host.put(
        "index.py", "import os, sys\nopen(os.path.realpath(sys.argv[1]) + '.idx', 'w').write('i')"
    )
    text = on_host.task("t", f"python3 {script} ~{{f}}; cat ~{{f}}.idx")
    assert on_host.submit(text, f"f={on_host.put('a.fa')}") == {"said": "i"}


def test_a_small_input_is_safe_from_anything(tasks):
    command = unseen("echo x >> $F") + " 2>/dev/null; cat $F"
    assert tasks.submit(tasks.task("t", command), f"f={tasks.put('a', 'a')}") == {"said": "ax"}
    assert tasks.tries() == [1]


@pytest.mark.parametrize(
    ("command", "site", "what"),
    [
        ("echo x >> ~{f}", '[tasks.t]\ninputs = "link"', "was changed"),
        ("mv ~{f} .", '[tasks.t]\ninputs = "in-place"', "was moved or removed"),
        ("rm ORIGINAL", "", "was moved or removed"),
    ],
)
def test_a_change_that_cannot_be_stopped_fails_the_shard(on_host, command, site, what):
    file = on_host.put("a.fa")
    text = on_host.task("t", command.replace("ORIGINAL", str(file)))
    (error,) = on_host.submit(text, f"f={file}", site=site, check=1).values()
    assert (error["errorType"], f"{file} {what}" in error["reason"]) == ("InputError", True)


def test_a_write_to_the_originals_own_path_is_stopped(on_host):
    file = on_host.put("a", "a")
    (error,) = on_host.submit(on_host.task("t", f"echo x >> {file}"), f"f={file}", check=1).values()
    assert (f"could change the input {file}" in error["reason"], file.read_text()) == (True, "a")


def test_a_command_may_write_to_a_file_beside_an_input_by_its_own_path(on_host):
    file, log = on_host.put("a.fa"), on_host.put("a.log")
    (on_host.folder / "t.wdl").write_text("version 1.1\n" + on_host.task("t", f"echo end >> {log}"))
    on_host.command("submit", "t.wdl", f"f={file}", "--dir", "run", "--wait")
    assert (log.read_text().count("end"), on_host.tries()) == (1, [1])


def test_another_programs_write_beside_an_input_is_no_fault(on_host):
    file, log = on_host.put("a.fa"), on_host.put("a.log")
    (on_host.folder / "t.wdl").write_text(
        "version 1.1\n"
        + on_host.task("t", f"touch {on_host.folder}/up; until grep -q end {log}; do sleep 0.1; done")
    )
    run = on_host.command.popen("submit", "t.wdl", f"f={file}", "--dir", "run", "--wait")
    subprocess.run(
        f"until [ -e up ]; do sleep 0.1; done; echo end >> {log}", shell=True, cwd=on_host.folder, timeout=30
    )
    assert (run.wait(30), on_host.tries()) == (0, [1])


def test_the_site_chooses(tasks):
    file = tasks.put("a", "a")
    command = [
        "[ -L ~{f} ] && echo link || { [ ~{f} -ef " + str(file) + " ] && echo in-place || echo copy; }"
    ]
    for mode in ("link", "copy", "in-place"):
        assert tasks.each(command, file, site=f'[tasks.t]\ninputs = "{mode}"') == [mode]


def test_the_site_names_an_image_for_a_task_that_has_none(on_host, contained):
    site = f'[tasks.t]\ncontainer = "{contained.image}"'
    assert on_host.submit(on_host.task("t", "cat /etc/of-the-image", ""), site=site) == {"said": "image"}
    assert str(contained.image) in on_host.command("pull", "w.wdl", "--site", "site.toml").stdout


@pytest.mark.parametrize("crowd", [0, 40])
def test_companions_and_neighbours_are_found(tasks, crowd):
    file = tasks.put("s1/ref.fa")
    for name in ("ref.fa.fai", "ref.dict", "notes.txt", "more/deep", *map(str, range(crowd))):
        tasks.put(f"s1/{name}", name)
    expected = {
        "cat ~{f}.fai ~{sub(f, 'fa$', 'dict')}": "ref.fa.fairef.dict",
        "d=$(dirname ~{f}); cat $d/*.txt $d/more/deep; basename $d": "notes.txtmore/deeps1",
        "cat ~{sub(f, 'ref.fa$', 'notes.txt')}": "notes.txt",
        "d=$(dirname ~{f}); echo new > $d/notes.txt; rm $d/more/*; cat $d/*.txt": "new",
        "cat $(dirname ~{f})/../s1/notes.txt": "notes.txt",
        unseen("cat $(dirname $F)/notes.txt"): "notes.txt",
    }
    assert tasks.each(list(expected), file) == list(expected.values())


@pytest.mark.parametrize("crowd", [0, 300])
def test_a_directory(tasks, crowd):
    tasks.put("db/sub/a.fa")
    for number in range(crowd):
        tasks.put(f"db/many/{number}", "")
    expected = {
        "find ~{f} -type f | wc -l": str(crowd + 1),
        "echo x >> ~{f}/sub/a.fa; tail -1 ~{f}/sub/a.fa": "x",
        "samtools faidx ~{f}/sub/a.fa; ls ~{f}/sub | xargs": "a.fa a.fa.fai",
        "mv ~{f} mine; rm mine/sub/a.fa; ls mine/sub | wc -l": "0",
        "cp -r ~{f} mine; echo x >> mine/sub/a.fa; tail -1 mine/sub/a.fa": "x",
        unseen("echo x >> $F/sub/a.fa") + "; tail -1 $F/sub/a.fa": "x",
    }
    assert tasks.each(list(expected), tasks.data / "db", "Directory") == list(expected.values())


@pytest.mark.parametrize("count", [2, 150])
def test_an_array_with_one_name_for_all(tasks, count):
    files = [str(tasks.put(f"s{n}/fastq/r", f"{n}\n")) for n in range(count)]
    (tasks.folder / "i.json").write_text(json.dumps({"fs": files}))
    command = "while read -r f; do cat $f; rm $f; done < ~{write_lines(fs)}"
    outputs = tasks.submit(tasks.task("t", command, "Array[File] fs"), "-i", "i.json")
    assert outputs["said"].split() == list(map(str, range(count)))


def test_a_long_array_that_is_only_read_stays_in_place(tasks):
    files = [str(tasks.put(f"s{n}/r", "")) for n in range(150)]
    (tasks.folder / "i.json").write_text(json.dumps({"fs": files}))
    text = tasks.task("t", "cat ~{sep(' ', fs)} > all; gzip all; echo ~{fs[0]}", "Array[File] fs")
    assert tasks.submit(text, "-i", "i.json") == {"said": files[0]}


@pytest.mark.parametrize("run", ["run", "my run"])
def test_outputs_that_are_inputs_or_beside_them_last(tasks, run):
    file, tasks.run = tasks.put("ref.fa"), tasks.folder / run
    text = tasks.task("index", "samtools faidx ~{f}", outputs='File ref = f  File fai = f + ".fai"')
    text += tasks.task("passes", "ln -s ~{f} link", outputs='File same = f  File link = "link"')
    text += tasks.task("moves", "mv ~{f} moved", outputs='File moved = "moved"  Float was = size(f)')
    text += tasks.task("uses", "cut -f1 '~{f}.fai'; echo x >> '~{other}'", "File f  File fai  File other")
    text += """workflow w { input { File f }
      call index { f }  call passes { f }  call moves { f }
      call uses { f, fai = index.fai, other = moves.moved }
      call uses as again { f = index.ref, fai = index.fai, other = passes.link }
      output {
        Array[File] files = [index.ref, passes.link, moves.moved]  File same = passes.same
        File fai = index.fai
        Array[String] said = [uses.said, again.said]  Float was = moves.was
      } }"""
    outputs = tasks.submit(text, f"f={file}")
    assert (outputs["same"], outputs["said"], outputs["was"]) == (str(file), ["c", "c"], file.stat().st_size)
    tasks.command("clean", tasks.run)
    copied = json.loads(tasks.command("outputs", tasks.run, "--to", "got").stdout)
    for path in (*outputs["files"], *copied["w.files"]):
        assert Path(path).read_bytes() == file.read_bytes()
    assert Path(copied["w.fai"]).read_text().startswith("c\t")


def test_a_trial_by_hand_has_inputs_of_its_own(tasks):
    file = tasks.put("a.fa")
    tasks.submit(
        tasks.task("t", unseen("echo x >> $F") + "; tail -1 $F; mv $F .; false"), f"f={file}", check=1
    )
    before = tasks.snapshot()
    tasks.command("debug", tasks.run, "--dir", "trial", check=1)
    assert ((tasks.folder / "trial/stdout").read_text(), tasks.snapshot()) == ("x\n", before)
