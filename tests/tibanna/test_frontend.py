"""Reading and checking Tibanna job descriptions, without running them."""

import json
import os
from pathlib import Path

import pytest
from support.batches import job

from hpcwdl.errors import BadInput
from hpcwdl.frontend import Submission
from hpcwdl.site.settings import InstanceType, Site
from hpcwdl.store.folder import RunFolder
from hpcwdl.tibanna import frontend
from hpcwdl.tibanna.building import shell_text
from hpcwdl.tibanna.sizing import instance_size
from hpcwdl.units import GIB

WDL = {"language": "wdl", "wdl_directory_local": ".", "wdl_main_filename": "w.wdl"}


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("a").touch()
    Path("w.wdl").write_text(
        "version 1.0\ntask t { input { String s = '' } command {} output { File f = 'f' } }"
    )
    buckets = dict.fromkeys(("b", "my-results", "my-logs"), str(tmp_path)) | {"c": "/etc"}
    site = Site(buckets=buckets, instance_types={"big.metal": InstanceType(128, 512 * GIB, 2)})

    def prepare(document, name="job.json"):
        Path(name).write_text(document if isinstance(document, str) else json.dumps(document))
        run = RunFolder(str(tmp_path / "run"))
        frontend.prepare(Submission([Path(name)]), run, site, print)
        return frontend.open_plan(run, site, None)

    return prepare


def reading(**fields):
    return job(input_files={"x": {"bucket_name": "b", "object_key": "a", **fields}})


def delivering(target, **args):
    return job(output_target={"file:///data1/out/a": target}, **args)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"args": {"output_S3_bucket": "b"}}, "config.log_bucket: is missing"),
        (job(container_image=""), "args.container_image: is missing"),
        (job(language="snakemak"), "did you mean 'snakemake'"),
        (job(command=3), "args.command: expected str | array | null, got int"),
        (job(language="cwl", cwl_version="draft-3"), "args.cwl_version: draft-3 is not supported"),
        (job(**WDL, wdl_child_filenames=["../x"]), "args.wdl_child_filenames: '../x' would not stay inside"),
        (
            job(**WDL, output_target={"t.g": "x"}),
            "args.output_target.t.g: the workflow has no such file output; did you mean 't.f'",
        ),
        (job(**WDL, input_parameters={"t.z": 1}), "is not an input of t"),
        (job(config={"instance_type": "q9.huge", "cpu": 0}), 'add [instance_types."q9.huge"]'),
        (job(config={"ebs_size": "lots"}), "config.ebs_size: 'lots' must be"),
        (job(config={"behavior_on_capacity_limit": "panic"}), "config.behavior_on_capacity_limit: invalid"),
        (job(top={"jobid": "../x"}), "jobid: names the job's log files"),
        (
            job(custom_errors=[{"error_type": "E", "pattern": "("}]),
            "args.custom_errors[0].pattern: is not a regular",
        ),
        (reading(object_key="gone"), "/gone does not exist"),
        (reading(object_key="../a"), "args.input_files.x: the key '../a' may not contain '..'"),
        (reading(object_key="/"), "args.input_files.x: object_key '/' names no object"),
        (reading(rename="../a"), "args.input_files.x.rename: '../a' would not stay inside"),
        (reading(rename=["a"]), "must have the same shape"),
        (reading(rename="r", mount=True), "mount cannot be used with rename"),
        (reading(unzip="xz"), "args.input_files.x.unzip: invalid"),
        (reading(object_key=[[[["a"]]]]), "up to three deep"),
        (job(input_files={"x": ["s3://b/hosts", "s3://c/hosts"]}), "would both land at /data1/input/hosts"),
        (job(input_files={"file:///etc/a": "s3://b/a"}), "must be under /data1/input"),
        (job(input_files={"file:///data1/input/../../a": "s3://b/a"}), "may not contain '..'"),
        (job(output_target={"report": "x"}), "a shell job has no named outputs"),
        (delivering("../x"), "may not contain '..'"),
        (delivering({"object_key": "k", "unzip": True}), "needs object_prefix"),
        (delivering({"object_key": "k", "object_prefix": "p"}), "not both"),
        (delivering({"object_key": "k", "tag": "plain"}), "Key1=Value1"),
        ([delivering("k"), delivering("s3://b/k")], "job.json[0] also delivers to"),
        ([job(top={"jobid": "j"})] * 2, "job.json[1]: jobid: job.json[0] has the same one"),
        (job(dependency={"job_id": ["nobody"]}), "dependency: no job has the jobid or run_name 'nobody'"),
        ([job(top={"jobid": a}, dependency={"job_id": [b]}) for a, b in ("ab", "ba")], "wait for each other"),
    ],
)
def test_refusals_name_the_field(prepare, document, message):
    with pytest.raises(BadInput) as refusal:
        prepare(document)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"cpu": 2, "mem": 4}, (2, 5, 15, 0)),
        ({"cpu": "2", "mem": 4, "mem_as_is": True, "ebs_size": 30, "ebs_size_as_is": True}, (2, 4, 30, 0)),
        ({"instance_type": ["c5.4xlarge", "t3.small"], "cpu": 64, "mem": 1, "ebs_size": 3}, (2, 2, 15, 0)),
        ({"instance_type": "big.metal", "ebs_size": "5.5x"}, (128, 512, 22 + 5, 0)),
        ({"instance_type": "t2.micro", "spot_instance": True}, (1, 1, 15, 100)),
        (
            {
                "instance_type": "t2.micro",
                "spot_instance": True,
                "behavior_on_capacity_limit": "retry_without_spot",
            },
            (1, 1, 15, 1),
        ),
    ],
)
def test_config_becomes_a_request(prepare, config, expected):
    os.truncate("a", 4 * GIB)
    [shard] = prepare(reading() | {"config": {"log_bucket": "b", **config}}).take(9)
    request = shard.request
    assert (request.cpu, request.memory / GIB, request.disks[0][1] / GIB, request.preemptible) == expected


@pytest.mark.parametrize(
    ("name", "cpu", "gib", "gpus"),
    [
        ("t3.nano", 2, 0.5, 0),
        ("t2.medium", 2, 4, 0),
        ("t3a.2xlarge", 8, 32, 0),
        ("c4.2xlarge", 8, 15, 0),
        ("c4.8xlarge", 36, 60, 0),
        ("c5.9xlarge", 36, 72, 0),
        ("c5n.4xlarge", 16, 42, 0),
        ("m5a.xlarge", 4, 16, 0),
        ("m7i-flex.large", 2, 8, 0),
        ("r6g.medium", 1, 8, 0),
        ("i3.2xlarge", 8, 61, 0),
        ("g4dn.12xlarge", 48, 192, 4),
        ("p3.2xlarge", 8, 61, 1),
    ],
)
def test_instance_sizes(name, cpu, gib, gpus):
    assert instance_size(name, {}) == InstanceType(cpu, int(gib * GIB), gpus)


def test_one_level_of_escaping_is_undone():
    assert shell_text([r'echo "\$A" $B \`c\`', r"tr '\n' \\\\"]) == r"""echo "$A" $B `c`; tr '\n' \\"""


def test_yaml_parameters_take_the_workflows_types(prepare):
    text = """
    args: {language: wdl, wdl_directory_local: ., wdl_main_filename: w.wdl, output_S3_bucket: b,
           input_parameters: {t.s: 007}}
    config: {log_bucket: b, cpu: 3, mem: 1, mem_as_is: true, spot_instance: false}
    """
    [shard] = prepare(text, "job.yaml").take(9)
    assert (shard.inputs, shard.request.cpu, shard.request.memory) == ({"s": "007"}, 3, GIB)


def test_unknown_fields_are_named_with_the_nearest(prepare, capsys):
    prepare(job(output_targets={}, top={"_tibanna": {}}))
    assert "args.output_targets (did you mean 'output_target'?)\n" in capsys.readouterr().out


def test_a_workflows_disk_is_sized_once_the_job_it_waits_for_has_made_the_inputs(prepare):
    Path("w.wdl").write_text("version 1.0\ntask t { input { File f } command {} }")
    fields = {"input_files": {"f": "s3://b/made"}, "dependency": {"job_id": ["maker"]}}
    plan = prepare([job(top={"jobid": "maker"}), job(config={"ebs_size": "3x"}, **WDL, **fields)])
    [maker] = plan.take(10)
    with open("made", "wb") as sparse:
        sparse.truncate(10 * GIB)
    plan.succeeded(maker.key, {})
    [call] = plan.take(10)
    assert call.request.disks == (("", 35 * GIB),)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (
            job(**WDL, input_parameters={"ss": 1}),
            r"job.json: args.input_files or input_parameters: ss is not",
        ),
        (job(**WDL, output_target={"ff": "f"}), r"job.json: args.output_target.ff: the workflow has no such"),
        ([job(output_target={"file:///data1/out/f": "f"})] * 2, r"job.json\[0\] also delivers to"),
        (job("a\0"), "args.command: has a NUL"),
        (job(output_target={"file:///data1/\0": "f"}), "args.output_target.*NUL"),
        (job(custom_errors=[{"error_type": "E", "pattern": "a{99999999999}"}]), "pattern: is not a regular"),
    ],
)
def test_check_finds_what_submit_would(prepare, document, message):
    Path("job.json").write_text(json.dumps(document))
    with pytest.raises(BadInput, match=message):
        frontend.check(Submission([Path("job.json")]), Site(), print)


def test_check_needs_neither_inputs_nor_earlier_runs(prepare):
    document = job(config={"ebs_size": "2x"}, input_files={"x": "s3://b/no"}, dependency={"job_id": "no"})
    Path("job.json").write_text(json.dumps(document))
    assert (
        frontend.check(Submission([Path("job.json")]), Site(buckets={"b": "/none"}), print)
        == "Tibanna job job, shell"
    )


def test_false_stands_for_an_inputs_option_left_out(prepare):
    assert len(prepare(reading(unzip=False, rename="", mount=None)).take(2)) == 1
