"""Tibanna jobs, run through the installed command."""

import bz2
import gzip
import io
import json
import zipfile

import pytest
from support.batches import IMAGE, job
from support.cluster import until


def data(key, **fields):
    return {"bucket_name": "my-data", "object_key": key, **fields}


def zipped(**members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def wdl(lab, text, **fields):
    lab.put("flow/main.wdl", f"version 1.0\n{text}")
    return job(language="wdl", wdl_directory_local="flow", wdl_main_filename="main.wdl", **fields)


def test_inputs_land_where_commands_expect_them(each_lab):
    lab = each_lab
    for name in ("d/a", "d/b", "d/a.idx", "m/big", "m/beside"):
        lab.put(f"buckets/my-data/{name}", f"{name}\n")
    lab.put("buckets/my-data/z.gz", gzip.compress(b"gz\n"))
    lab.put("buckets/my-data/y.bz2", bz2.compress(b"bz2\n"))
    inputs = {
        "nested": data([["d/a", "d/b"], ["d/a"]], rename=[["one", "sub/two"], [""]]),
        "packed": data("z.gz", unzip="gz"),
        "mounted": data("m/big", mount=True),
        "blank": data(""),
        "file:///data1/shell/y.bz2": data("y.bz2", unzip="bz2"),
        "file:///data1/shell/own.gz": "s3://my-data/z.gz",
    }
    command = [
        "gunzip own.gz",
        "cat y own > /data1/out/all",
        "cd /data1/input",
        "echo changed >> d/a",
        "cat one sub/two d/a d/a.idx z ../input-mounted-my-data/m/* >> ../out/all",
    ]
    target = {"file:///data1/out/all": "all"}
    lab.succeed(
        job(command, input_files=inputs, secondary_files={"nested": data("d/a.idx")}, output_target=target)
    )
    assert lab.read("buckets/my-results/all").split() == [
        "bz2",
        "gz",
        "d/a",
        "d/b",
        "d/a",
        "changed",
        "d/a.idx",
        "gz",
        "m/beside",
        "m/big",
    ]
    assert (lab.folder / "buckets/my-data/z.gz").exists()
    assert lab.read("buckets/my-data/d/a") == "d/a\n"
    assert not (lab.run / "calls/job/0/work/data1/input/one").exists()


def test_every_form_of_target(each_lab):
    lab = each_lab
    lab.put("buckets/my-data/a.zip", zipped(**{"x/y": "zipped"}))
    targets = {
        "file:///data1/out/a": "plain/key",
        "file:///data1/shell/b": "s3://other/b",
        "file:///data1/shell/c": {"object_key": "c", "bucket_name": "other"},
        "file:///data1/out/d/e": {"object_prefix": "prefix"},
        "file:///data1/out/d": {"object_prefix": "tree/"},
        "file:///data1/input/a.zip": {"object_prefix": "members", "unzip": True},
    }
    command = "printf b > b; printf c > c; cd ../out; mkdir d; printf a > a; printf i > a.idx; printf e > d/e"
    secondary = {"file:///data1/out/a": "plain/key.idx"}
    lab.succeed(
        job(
            command,
            input_files={"z": data("a.zip")},
            output_target=targets,
            secondary_output_target=secondary,
        )
    )
    assert lab.files("buckets/other") == {"b": "b", "c": "c"}
    assert lab.files("buckets/my-results") == {
        "plain/key": "a",
        "plain/key.idx": "i",
        "prefix/d/e": "e",
        "tree/e": "e",
        "members/x/y": "zipped",
    }


def test_an_archive_member_cannot_leave_its_folder(lab):
    lab.put("buckets/my-data/a.zip", zipped(**{"fine": "x", "../../escaped": "x"}))
    target = {"file:///data1/input/a.zip": {"object_prefix": "members", "unzip": True}}
    entry = lab.fail(job(input_files={"z": data("a.zip")}, output_target=target))["job"]
    assert (entry["errorType"], "would not stay inside" in entry["reason"]) == ("OutputError", True)
    assert not lab.files("buckets/my-results") and not list(lab.folder.rglob("escaped"))


def test_s3_with_a_profile_tags_and_logs(lab, s3):
    lab.command.env |= s3.env
    s3.put("in/a.gz", gzip.compress(b"from s3\n"))
    s3.put("logs/j1.error", b"of an earlier attempt")
    description = job(
        "cat /data1/input/in/a | tee /data1/out/a",
        {"log_bucket": f"{s3.bucket}/logs", "ebs_size": "2x"},
        {"jobid": "j1"},
        input_files={
            "a": {"bucket_name": s3.bucket, "object_key": "in/a.gz", "unzip": "gz", "profile": "lab"}
        },
        output_S3_bucket=s3.bucket,
        output_target={"file:///data1/out/a": {"object_key": "out/a", "tag": "K1=V%201&K2=V2"}},
    )
    assert lab.succeed(description) == {"job.jobid": "j1", "job.outputs": [f"{s3.url}/out/a"]}
    assert s3.get("out/a") == s3.get("logs/j1.log") == b"from s3\n"
    assert s3.tags("out/a") == {"K1": "V 1", "K2": "V2"}
    assert {"logs/j1.success", "logs/j1.error"}.intersection(s3.keys()) == {"logs/j1.success"}


def test_a_failure_gets_its_custom_name_and_a_log_and_secrets_stay_out(lab):
    errors = [{"error_type": "Unmatched pairs", "pattern": "different names: .+\n.+", "multiline": True}]
    description = job(
        f"test -e {lab.folder}/mended && exit; echo 'different names: r1'; echo r2; exit 3",
        {"password": "open-sesame", "key_name": "my-key-pair", "ebs_type": "io1"},
        {"jobid": "j1", "_tibanna": {"password": "open-sesame"}},
        custom_errors=errors,
    )
    entry = lab.fail(description)["job"]
    assert (entry["errorType"], entry["returnCode"], "r2" in entry["reason"]) == ("Unmatched pairs", 3, True)
    assert "ignoring cloud-only fields: password, key_name, ebs_type\n" in lab.done.stderr
    logs = lab.files("buckets/my-logs")
    assert "different names: r1" in logs["j1.log"]
    assert "Unmatched pairs" in logs["j1.error"] and "j1.success" not in logs
    stored = [
        path.read_bytes()
        for top in (lab.run, lab.folder / "buckets")
        for path in top.rglob("*")
        if path.is_file()
    ]
    assert not [content for content in stored if b"open-sesame" in content or b"my-key-pair" in content]
    lab.put("mended", "")
    lab.command("resubmit", lab.run, "--wait")
    assert {"j1.success", "j1.error"} & set(lab.files("buckets/my-logs")) == {"j1.success"}


def test_a_cancelled_job_still_sends_its_log(lab, slurm):
    lab.start(job(f"echo begun; touch {lab.folder}/begun; sleep 100", top={"jobid": "j1"}))
    until((lab.folder / "begun").exists, "the command's start")
    lab.command("cancel", lab.run)
    logs = lab.files("buckets/my-logs")
    assert ("begun" in logs["j1.log"], "Cancelled" in logs["j1.error"]) == (True, True)


def test_descriptions_share_an_array(lab, slurm):
    jobs = [job(f"echo {n} > n", output_target={"file:///data1/shell/n": str(n)}) for n in range(6)]
    lab.succeed(jobs[0], jobs[1], jobs[2:])
    assert lab.files("buckets/my-results") == {str(n): f"{n}\n" for n in range(6)}
    assert lab.arrays() == 1


def second_step(dependency):
    return job(
        "cat /data1/input/first > second; echo 2 >> second",
        {"ebs_size": "3x"},
        {"jobid": "second"},
        input_files={"file:///data1/input/first": "s3://my-results/first"},
        output_target={"file:///data1/shell/second": "second"},
        dependency=dependency,
    )


def first_step(command):
    target = {"file:///data1/shell/first": "first"}
    return job(f"{command} && echo 1 > first", {"run_name": "step_one"}, output_target=target)


def test_a_job_waits_for_another_of_the_same_submission(lab):
    arn = "arn:aws:states:us-east-1:1:execution:tibanna_unicorn:step_one"
    steps = [second_step({"exec_arn": [arn]}), first_step(f"test -e {lab.folder}/go")]
    assert list(lab.fail(steps)) == ["job[1]"]
    assert "second.error" in lab.files("buckets/my-logs")
    lab.put("go", "")
    lab.command("resubmit", lab.run, "--wait")
    assert lab.read("buckets/my-results/second") == "1\n2\n"


def test_a_job_waits_for_another_run_unattended(lab, slurm):
    lab.start(first_step(f"until test -e {lab.folder}/go; do sleep 0.1; done"), run="first")
    lab.start(second_step({"job_id": ["step_one"]}))
    assert json.loads(lab.command("status", lab.run, "--json").stdout)["state"] == "running"
    lab.put("go", "")
    lab.command("wait", lab.run)
    assert lab.read("buckets/my-results/second") == "1\n2\n"


def test_a_failed_run_fails_those_that_depend_on_it(lab):
    lab.fail(first_step("false"), run="first")
    assert lab.fail(second_step({"exec_arn": ["first"]})) == {}
    assert f"depends on the run {lab.folder}/first, which failed" in json.loads(lab.done.stdout)["reason"]


COPY = f"""
workflow w {{
  input {{ Array[File] files  String tag = "" }}
  scatter (file in files) {{ call copy {{ input: file = file, tag = tag }} }}
  output {{ Array[File] copies = copy.out  File first = copy.out[0]  Int count = length(files) }}
}}
task copy {{
  input {{ File file  String tag }}
  command <<<
    cat '~{{file}}'* > out.txt; echo "~{{tag}}$WHO" >> out.txt; echo index > out.txt.idx
    echo "copied ~{{basename(file)}}" >&2; ! grep -q broken out.txt
  >>>
  output {{ File out = "out.txt" }}
  runtime {{ docker: "{IMAGE}" }}
}}
"""


def test_wdl_inputs_are_staged_and_arrays_delivered(each_lab):
    lab = each_lab
    lab.put("buckets/my-data/a.gz", gzip.compress(b"a\n"))
    lab.put("buckets/my-data/b.gz", gzip.compress(b"b\n"))
    lab.put("buckets/other/far/index", "idx\n")
    description = wdl(
        lab,
        COPY,
        input_files={"w.files": data(["a.gz", "b.gz"], unzip="gz")},
        secondary_files={"w.files": {"bucket_name": "other", "object_key": "far/index", "rename": "a.idx"}},
        input_env={"WHO": "me"},
        output_target={"w.copies": {"object_prefix": "all"}, "w.first": ""},
        secondary_output_target={"w.first": "first.idx"},
    )
    assert lab.succeed(description)["main.results"]["w.count"] == 2
    first = "a\nidx\nme\n"
    expected = {"all/0/out.txt": first, "all/1/out.txt": "b\nme\n", "out.txt": first, "first.idx": "index\n"}
    assert lab.files("buckets/my-results") == expected


def test_wdl_jobs_from_a_url_succeed_and_fail_apart(lab, web):
    web.put("flows/main.wdl", f"version 1.0\n{COPY}")
    lab.put("buckets/my-data/a", "a\n")
    jobs = [
        job(
            top={"jobid": tag},
            language="wdl",
            wdl_directory_url=f"{web.url}/flows",
            wdl_main_filename="main.wdl",
            input_files={"w.files": data(["a"], rename=[rename])},
            input_parameters={"w.tag": tag},
            output_target={"w.first": tag},
            custom_errors=[{"error_type": tag.title(), "pattern": "copied .*"}],
        )
        for tag, rename in (("renamed", "r"), ("fine", ""), ("broken", ""))
    ]
    tasks = lab.fail(jobs)
    assert {key: entry["errorType"] for key, entry in tasks.items()} == {"main[2].copy[0]": "Broken"}
    assert lab.files("buckets/my-results") == {"renamed": "a\nrenamed\n", "fine": "a\nfine\n"}
    logs = lab.files("buckets/my-logs")
    assert "copied r\n" in logs["renamed.log"] and "copied a\n" in logs["broken.log"]
    assert {"fine.success", "broken.error"} <= logs.keys() and "fine.error" not in logs


def test_a_cwl_workflow_runs_its_steps_in_a_pulled_image(lab, sif, registry):
    lab.use_containers(sif)
    lab.containers = 'pull_options = ["--no-https"]'
    lab.command.env |= {"APPTAINERENV_LEAK": "1", "APPTAINER_BIND": f"{lab.folder}:/leak"}
    image, _ = registry.push("cwl/tools:1")
    lab.put("buckets/my-data/a", "a\n")
    lab.put("buckets/other/a.idx", "idx\n")
    file = {"type": "File", "secondaryFiles": [".idx"]}
    step = {
        "cwlVersion": "v1.0",
        "class": "CommandLineTool",
        "baseCommand": ["sh", "-c", 'cat "$0" "$0.idx" /etc/of-the-image; echo $WHO$LEAK; test ! -e /leak'],
        "inputs": {"file": file | {"inputBinding": {"position": 1}}},
        "stdout": "seen.txt",
        "outputs": {"seen": "stdout"},
    }
    workflow = {
        "cwlVersion": "v1.0",
        "class": "Workflow",
        "hints": [{"class": "DockerRequirement", "dockerPull": image}],
        "inputs": {"file": file},
        "steps": {"look": {"run": "steps/look.cwl", "in": {"file": "file"}, "out": ["seen"]}},
        "outputs": [{"id": "#seen", "type": "File", "outputSource": "look/seen"}],
    }
    lab.put("flow/steps/look.cwl", step)
    lab.put("flow/main.cwl", workflow)
    description = job(
        language="cwl_v1",
        cwl_directory_local="flow",
        cwl_main_filename="main.cwl",
        cwl_child_filenames=["steps/look.cwl"],
        input_files={"file": data("a")},
        secondary_files={"file": {"bucket_name": "other", "object_key": "a.idx"}},
        input_env={"WHO": "me"},
    )
    lab.succeed(description)
    assert lab.files("buckets/my-results") == {"seen.txt": "a\nidx\nimage\nme\n"}


def test_a_folder_of_inputs_is_the_jobs_own(each_lab):
    lab = each_lab
    lab.put("buckets/my-data/set/deep/a", "a\n")
    script = "cd /data1/input/set; echo b >> deep/a; cp deep/a index"
    target = {"file:///data1/input/set/index": "index"}
    lab.put("buckets/my-data/set/unread", "")
    lab.succeed(job(script, input_files={"set": data("set")}, output_target=target))
    assert lab.files("buckets/my-data") == {"set/deep/a": "a\n", "set/unread": ""}
    assert lab.read("buckets/my-results/index") == "a\nb\n"
    assert set(lab.files(lab.run / "calls/job/0/work/data1/input/set")) == {"deep/a", "index"}


def test_reuse_takes_over_the_jobs_that_are_unchanged(lab):
    def copying(name):
        script = f"echo {name} >> {lab.folder}/ran; cat /data1/input/{name} > out"
        return job(script, input_files={"x": data(name)}, output_target={"file:///data1/shell/out": name})

    for name in "abc":
        lab.put(f"buckets/my-data/{name}", name)
    jobs = [copying(name) for name in "abc"]
    lab.succeed(jobs)
    lab.put("buckets/my-data/b", "changed")
    (lab.folder / "buckets/my-results/c").unlink()
    lab.succeed(jobs, "--reuse", lab.run)
    assert sorted(lab.read("ran").split()) == ["a", "b", "b", "c", "c"]
    assert lab.files("buckets/my-results") == {"a": "a", "b": "changed", "c": "c"}


def test_an_earlier_outcome_is_withdrawn_when_a_job_starts(lab):
    marker = lab.put("buckets/my-logs/again.success", "")
    lab.succeed(job(f"test ! -e {marker}", top={"jobid": "again"}))
    assert marker.exists()


@pytest.mark.slow
def test_a_tibanna_job_gets_what_another_has_put_on_s3(lab, slurm, s3):
    lab.command.env |= s3.env
    s3.put("first", b"stale")
    first = job(
        "echo 1 > a",
        {"run_name": "one"},
        output_S3_bucket=s3.bucket,
        output_target={"file:///data1/shell/a": "first"},
    )
    second = job(
        "cat /data1/input/first > b",
        {"ebs_size": "3x"},
        input_files={"file:///data1/input/first": f"{s3.url}/first"},
        output_target={"file:///data1/shell/b": "second"},
        dependency={"job_id": ["one"]},
    )
    lab.succeed([first, second])
    assert lab.read("buckets/my-results/second") == "1\n"
    assert (lab.run / "calls/hpcwdl-fetch/0").exists()
