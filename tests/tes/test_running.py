"""What a TES task does, which is the same in a container and on the host."""

import json
import shutil

import pytest
from support.batches import IMAGE


def sh(text, **fields):
    return {"image": IMAGE, "command": ["sh", "-c", text], **fields}


def test_a_task_with_every_field(each_lab):
    lab = each_lab
    lab.put("in put/a, b:c.txt", "file\n")
    lab.put("tree/deep/leaf", "leaf\n")
    task = {
        "name": "All of it",
        "volumes": ["/scratch-area"],
        "inputs": [
            {"url": f"file://{lab.folder}/in%20put/a, b:c.txt", "path": "/tmp/in"},
            {"url": "tree", "path": "/ref", "type": "DIRECTORY"},
            {"content": "é $TASK_INDEX {% X %}\n", "url": "ignored", "path": "/ref/deep/note"},
            {"content": "#!/bin/sh\ncat /tmp/in\n", "path": "/run.sh"},
        ],
        "executors": [
            {"image": IMAGE, "command": ["/run.sh"], "stdout": "/scratch-area/first"},
            sh("echo bad >&2; exit 3", ignoreError=True, stderr="/logs/err"),
            sh(
                'cat - /ref/deep/* > all; echo "$WORD" >> all',
                stdin="/scratch-area/first",
                workdir="/o",
                env={"WORD": "$HOME"},
            ),
            sh(
                "mkdir -p /glob/x /dir/empty; cp /logs/err /glob/x/1.txt; : > /glob/x/2.no;"
                "echo top > /top; ln -s /tmp/in /dir/link"
            ),
        ],
        "outputs": [
            {"path": "/o/all", "url": "s3://my-results/all"},
            {"path": "/glob/*/?.txt", "pathPrefix": "/glob/", "url": "s3://my-results/matched"},
            {"path": "/dir", "url": "s3://my-results/dir", "type": "DIRECTORY"},
            {"path": "/top", "url": "s3://my-results/"},
        ],
    }
    outputs = lab.succeed(task, run='a run\'s "folder" é%#')
    assert lab.files("buckets/my-results") == {
        "all": "file\nleaf\né $TASK_INDEX {% X %}\n$HOME\n",
        "matched/x/1.txt": "bad\n",
        "dir/link": "file\n",
        "top": "top\n",
    }
    names = ("all", "matched/x/1.txt", "dir", "top")
    assert outputs == {"All of it.outputs": [f"{lab.folder}/buckets/my-results/{name}" for name in names]}
    assert lab.files("tree") == {"deep/leaf": "leaf\n"}


def test_failures_are_told_apart_and_deliver_nothing(each_lab):
    lab = each_lab
    lab.tables = '[[custom_errors]]\nerror_type = "BadPairs"\npattern = "pairs differ: .+"'
    template = {
        "executors": [sh("echo > /o/a"), sh('eval "$DO"', stderr="/o/err"), sh("echo > /o/b")],
        "outputs": [
            {"path": path, "url": f"out/{{% TASK_INDEX %}}{path}"} for path in ("/o/a", "/o/b", "/c")
        ],
    }
    rows = [
        {"DO": "echo > /c"},
        {"DO": "echo oh >&2; exit 42"},
        {"DO": "true"},
        {"DO": "echo pairs differ: r7 >&2; false"},
    ]
    tasks = lab.fail({"template": template, "vars": rows})
    assert {key: (entry["errorType"], entry["returnCode"]) for key, entry in tasks.items()} == {
        "task[1]": ("CommandFailed", 42),
        "task[2]": ("OutputError", 0),
        "task[3]": ("BadPairs", 1),
    }
    assert tasks["task[1]"]["reason"] == "executors[1] exited with code 42"
    assert (tasks["task[1]"]["stderr"], tasks["task[1]"]["inputs"]) == ("oh\n", rows[1])
    assert "/c is missing" in tasks["task[2]"]["reason"]
    assert set(lab.files("out")) == {"0/o/a", "0/o/b", "0/c"}


def test_inputs_are_not_changed(each_lab):
    lab = each_lab
    edited, replaced = lab.put("edited", "old\n"), lab.put("tree/replaced", "old\n")
    task = {
        "inputs": [{"url": "edited", "path": "/w/edited"}, {"url": "tree", "path": "/tree"}],
        "executors": [sh("echo more >> /w/edited; echo new", stdout="/tree/replaced")],
        "outputs": [
            {"path": "/w/edited", "url": "out/edited"},
            {"path": "/tree", "url": "out/tree", "type": "DIRECTORY"},
        ],
    }
    lab.succeed(task)
    assert lab.files("out") == {"edited": "old\nmore\n", "tree/replaced": "new\n"}
    assert edited.read_text() == replaced.read_text() == "old\n"


def test_a_container_shares_files_with_the_host(lab, sif):
    lab.use_containers(sif)
    lab.put("data", "kept\n")
    on_host = {"command": ["sh", "-c", "cat /w/in >> /w/out; ls /etc/of-the-image >> /w/out || true"]}
    inside = sh("echo own > /w/in && cat /w/in /etc/of-the-image >> /w/out")
    task = {"inputs": [{"url": "data", "path": "/w/in"}], "outputs": [{"path": "/w/out", "url": "out"}]}
    lab.succeed(task | {"executors": [on_host, inside, on_host]})
    assert (lab.read("out"), lab.read("data")) == ("kept\nown\nimage\nown\n", "kept\n")


def test_many_inputs(each_lab):
    inputs = [{"url": str(each_lab.put(f"many/{n}", f"{n}\n")), "path": f"/in/{n}"} for n in range(300)]
    each_lab.succeed({"inputs": inputs, "executors": [sh("cat /in/* | wc -l")]})
    assert each_lab.stdout("task") == "300\n"


def test_values_stay_text(lab):
    value = "{% B %} $TASK_INDEX {{ 1 + 1 }} \\1 %(B)s '\"; exit 9"
    command = ["sh", "-c", 'printf "%s|" "$@" "$A" "$N"', "-", "{% A %}", "$TASK_INDEX $TASK_INDEXES $B"]
    lab.succeed({"template": {"executors": [{"command": command}]}, "vars": [{"A": value, "B": "b"}]}, "N=7")
    assert lab.stdout("task") == f"{value}|0 $TASK_INDEXES $B|{value}|7|"


def test_wildcards_may_share_a_folder_but_never_a_file(lab):
    template = {
        "executors": [sh("echo $TASK_INDEX > /o/$NAME.txt")],
        "outputs": [{"path": "/o/*.txt", "path_prefix": "/o", "url": "out"}],
    }
    [(key, entry)] = lab.fail({"template": template, "vars": [{"NAME": name} for name in "aba"]}).items()
    winner = {"task[0]": 2, "task[2]": 0}[key]
    assert entry["errorType"] == "OutputError"
    assert f"task[{winner}] also delivers to" in entry["reason"]
    assert lab.files("out") == {"a.txt": f"{winner}\n", "b.txt": "1\n"}


def test_a_url_is_fetched_once_for_all_indexes(lab, web, s3):
    lab.command.env |= s3.env
    template = {
        "inputs": [
            {"url": web.put("ref.txt", "ref\n"), "path": "/in/ref"},
            {"url": s3.put("d/x", b"x\n")[:-2], "path": "/in/d"},
        ],
        "executors": [{"command": ["cat", "/in/ref", "/in/d/x"], "stdout": "/o/both"}],
        "outputs": [{"path": "/o/both", "url": s3.url + "/out/{% TASK_INDEX %}"}],
    }
    assert lab.succeed(template, "--repeat", 3) == {"task.outputs": [[f"{s3.url}/out/{n}"] for n in range(3)]}
    assert (web.requests, s3.get("out/2")) == (["/ref.txt"], b"ref\nx\n")


def test_dsub_wildcards_and_folders(each_lab):
    lab = each_lab
    for name in ("a.bam", "b.bam", "c.sam"):
        lab.put(f"buckets/my-data/reads/{name}", f"{name}\n")
    table = [
        "--env ID\t--label lab\t--input\t--input-recursive ALL\t--output ONE\t--output-recursive TREE",
        "s1\tx\tgs://my-data/reads/*.bam\tgs://my-data/reads\tgs://my-results/*.txt\tgs://my-results/tree",
        "s2\tx\tgs://my-data/reads/c.sam\t\tgs://my-results/*.txt\tgs://my-results/tree",
    ]
    script = (
        'cat $INPUT_0 > "$(dirname "$ONE")/$ID.txt"; mkdir $TREE/sub; echo ${ALL:+$(ls $ALL)} > $TREE/sub/$ID'
        "; echo dot > $TREE/.$ID"
    )
    lab.succeed({"executors": [sh(script)]}, "--rows", lab.put("tasks.tsv", "\n".join(table)))
    assert lab.files("buckets/my-results") == {
        "s1.txt": "a.bam\nb.bam\n",
        "s2.txt": "c.sam\n",
        "tree/sub/s1": "a.bam b.bam c.sam\n",
        "tree/sub/s2": "\n",
        "tree/.s1": "dot\n",
        "tree/.s2": "dot\n",
    }


def test_dsub_numbers_its_unnamed_columns(lab):
    first, second = lab.put("a", "a"), lab.put("b", "b")
    table = f"--input\t--input\n{first}\t{second}\n"
    lab.succeed({"executors": [sh('cat "$INPUT_1" "$INPUT_0"')]}, "--rows", lab.put("tasks.tsv", table))
    assert lab.stdout("task") == "ba"


def test_resources_reach_slurm_and_retries_are_counted(lab, slurm):
    parameters = {"Partition": "smt", "slurm_time": "7m", "maxRetries": "1", "VmSize": "big"}
    resources = {"cpuCores": "{% CPU %}", "ramGb": 0.5, "backendParameters": parameters}
    command = "echo $HPCWDL_CPU $HPCWDL_MEMORY $HPCWDL_ATTEMPT; exit 1"
    [entry] = lab.fail({"executors": [sh(command)], "resources": resources}, "CPU=3").values()
    assert (entry["stdout"], entry["slurm"]["partition"]) == (f"4 {1 << 29} 1\n", "smt")
    assert "vm_size is not supported" in lab.done.stderr


def test_resubmit_and_reuse_run_only_what_is_needed(lab):
    for n, text in enumerate(("good", "bad")):
        lab.put(f"in/{n}", text)
    template = {
        "inputs": [{"url": "in/{% TASK_INDEX %}", "path": "/i"}],
        "executors": [sh(f"echo $TASK_INDEX >> {lab.folder}/ran; grep good /i", stdout="/o")],
        "outputs": [{"path": "/o", "url": "out/{% TASK_INDEX %}"}],
    }
    assert list(lab.fail(template, "--repeat", 2)) == ["task[1]"]
    lab.put("in/1", "good now")
    outputs = json.loads(lab.command("resubmit", lab.run, "--wait").stdout)
    assert lab.succeed(template, "--repeat", 2, "--reuse", lab.run) == outputs
    assert sorted(lab.read("ran").split()) == ["0", "1", "1"]
    assert lab.files("out") == {"0": "good\n", "1": "good now\n"}


def test_links_among_outputs_mean_what_they_did_in_the_container(lab, sif):
    lab.use_containers(sif)
    private = lab.put("private/key", "private\n")
    lab.put("tree/file", "input\n")
    (lab.folder / "tree/own").symlink_to("/o/file")
    template = {
        "inputs": [{"url": "tree", "path": "/tree"}],
        "executors": [sh('cd /o; echo made > file; eval "$DO"')],
        "outputs": [{"path": "/o/sub/x", "url": "out/{% TASK_INDEX %}"}],
        "volumes": ["/o"],
    }
    scripts = [
        "ln -s /etc/of-the-image sub/x",
        "ln -s /tree/file hop; ln -s ../hop sub/x",
        'echo scratch > "$TMPDIR/t"; ln -s "$TMPDIR/t" sub/x',
        f"ln -s {private} sub/x",
        f"mkdir sub/x; ln -s {private.parent} sub/x/folder",
        f"rmdir sub; ln -s {lab.put('private/x', 'private').parent} sub",
        "ln -s /tree/own sub/x",
    ]
    tasks = lab.fail({"template": template, "vars": [{"DO": script} for script in scripts]})
    assert {key: entry["errorType"] for key, entry in tasks.items()} == {
        f"task[{n}]": "OutputError" for n in (3, 4, 5, 6)
    }
    assert lab.files("out") == {"0": "image\n", "1": "input\n", "2": "scratch\n"}
    assert str((lab.folder / "tree/own").readlink()) == "/o/file"


def test_brackets_in_an_outputs_name_are_no_pattern_without_a_prefix(lab):
    lab.succeed({"executors": [sh("echo x > '/o/a[1]?'")], "outputs": [{"path": "/o/a[1]?", "url": "out/"}]})
    assert lab.files("out") == {"a[1]?": "x\n"}


def test_a_remote_input_is_never_taken_for_unchanged_and_a_trial_fetches_aside(lab, web):
    task = {
        "inputs": [{"url": web.put("ref", "old\n"), "path": "/in/ref"}],
        "executors": [{"command": ["cat", "/in/ref"]}],
    }
    lab.succeed(task)
    web.put("ref", "new\n")
    lab.succeed(task, "--reuse", lab.run)
    assert lab.stdout("task") == "new\n"
    lab.command("debug", lab.run, "task", "--dir", "first")
    assert len(web.requests) == 2
    shutil.rmtree(lab.run / "downloads")
    lab.command("debug", lab.run, "task", "--dir", "second")
    assert (lab.read("second/stdout"), (lab.run / "downloads").exists()) == ("new\n", False)


def test_two_contents_cannot_share_a_path(lab):
    inputs = [{"path": "/a", "content": text} for text in "xy"]
    [entry] = lab.fail({"executors": [sh("cat /a")], "inputs": inputs}).values()
    assert (entry["errorType"], "two inputs would be staged at /a" in entry["reason"]) == ("InputError", True)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"executors": [sh("a\0")]}, "executors[0].command[2]"),
        ({"outputs": [{"path": "/a\0"}]}, "outputs[0].path"),
        ({"outputs": [{"path": "/a", "url": "a\0"}]}, "outputs[0].url"),
        ({"outputs": [{"path": "/a", "url": "file:///a%00"}]}, "outputs[0].url"),
    ],
)
def test_a_nul_character_is_refused_by_its_field(lab, fields, field):
    assert f"{field}: has a NUL" in lab.start({"executors": [sh("true")]} | fields, check=2).stderr
