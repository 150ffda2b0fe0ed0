"""Variables that are secret, and variables whose names the system relies on."""

import os
import re

import pytest
from support.batches import IMAGE, job

TELL_ALL = 'set -x; env; echo "$API_TOKEN" >&2; exit 1'


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def leaks(lab, *others):
    """Each SEKRET in a file, or in a name, that another user could read, once a report has been made."""
    lab.command("report", lab.run, "-o", "report.html")
    said = [lab.done.stdout, lab.done.stderr, lab.command("errors", lab.run, check=False).stdout]
    found = {("printed", secret) for secret in re.findall(r"SEKRET\w*", "".join(said))}
    pending = [lab.run, lab.folder / "report.html", *(lab.folder / name for name in others)]
    while pending:
        path = pending.pop()
        text = path.name
        if path.is_symlink():
            text += os.readlink(path)
        elif path.stat().st_mode & 0o044 and path.is_dir():
            pending += path.iterdir()
        elif path.stat().st_mode & 0o044:
            text += path.read_text(errors="replace")
        found |= {(str(path.relative_to(lab.folder)), secret) for secret in re.findall(r"SEKRET\w*", text)}
    return found


def task(script, **executor):
    return {"executors": [{"image": IMAGE, "command": ["sh", "-c", script], **executor}]}


def test_a_dsub_tables_secrets_stay_private_and_the_failed_row_is_named(each_lab, web, slurm):
    lab, url = each_lab, web.put("in.txt", "x")
    signed = f"{url}?next=s3://b/k&X-Amz-Signature=SEKRETurl"
    header = "--env SAMPLE\t--input IN\t--env API_TOKEN\t--env DEPTH"
    lab.put("rows.tsv", f"{header}\npatient-0001\t{signed}\tSEKRETrow\t30\n")
    script = f'cat "$IN"; {TELL_ALL}'
    document = task(script, env={"DB_PASSWORD": "SEKRETmap"})
    entry = lab.fail(document, "--rows", "rows.tsv", "LICENSE_KEY=SEKRETall")["task[0]"]
    assert leaks(lab) == set()
    assert entry["inputs"] == {"SAMPLE": "patient-0001", "IN": url, "API_TOKEN": "***", "DEPTH": "30"}
    assert "API_TOKEN=***\n" in entry["stdout"] and "SAMPLE=patient-0001\n" in entry["stdout"]
    assert "API_TOKEN=SEKRETrow\n" in lab.stdout("task")


def test_a_secret_with_an_ordinary_name_is_copied_to_no_readable_file(lab):
    template = task("cat /in/settings >/dev/null; exit 1") | {
        "inputs": [{"path": "/in/settings", "content": "{% LOGIN %}"}],
        "outputs": [{"path": "/out/x", "url": "results/{% DRUG %}"}],
    }
    row = {"DRUG": "paracetamol", "LOGIN": "SEKRETfile", "OTHER": "SEKRETenv"}
    row |= {"OPTIONS": "--depth 30 --fast", "MORE": "--password SEKRETword"}
    entry = lab.fail({"template": template, "vars": [row]})["task[0]"]
    assert leaks(lab) == set()
    assert entry["inputs"] == row | {"LOGIN": "***", "OTHER": "***", "MORE": "***"}


def test_a_signature_that_a_template_adds_to_a_url_is_hidden(lab, web):
    inputs = [{"path": "/in/f", "url": f"{web.url}/{{% FILE %}}?sig={{% S %}}"}]
    rows = [{"FILE": "absent-file", "S": "SEKRETsig"}]
    entry = lab.fail({"template": task("true") | {"inputs": inputs}, "vars": rows})["task[0]"]
    assert leaks(lab) == set()
    assert (entry["errorType"], entry["inputs"]) == ("InputError", {"FILE": "absent-file", "S": "***"})


def test_a_secret_that_only_a_placeholder_carries_is_masked(lab):
    lab.fail({"template": task("echo {% api-token %}; exit 1"), "vars": [{"api-token": "SEKRETarg"}]})
    assert leaks(lab) == set()
    assert lab.stdout("task") == "SEKRETarg\n"


def test_a_partials_env_and_content_are_hidden(lab):
    partial = {
        "executors": [{"env": {"API_TOKEN": "SEKRETa", "SAMPLE": "patient-0001"}}],
        "inputs": [{"path": "/in/key", "content": "SEKRETb"}],
    }
    entry = lab.fail({"template": task(TELL_ALL), "partials": [partial]})["task[0]"]
    assert leaks(lab) == set()
    assert entry["inputs"]["executors"] == [{"env": {"API_TOKEN": "***", "SAMPLE": "patient-0001"}}]


def test_a_run_that_succeeds_shows_no_secret_nor_does_one_that_reuses_it(lab, web):
    template = task("env; echo done > /out/x") | {
        "inputs": [{"path": "/in/f", "url": "{% URL %}"}, {"path": "/in/key", "content": "{% API_TOKEN %}"}],
        "outputs": [{"path": "/out/x", "url": "results/x"}],
    }
    row = {"API_TOKEN": "SEKRETrow", "URL": web.put("in.txt", "x") + "?Signature=SEKRETurl"}
    batch = {"template": template, "vars": [row]}
    lab.succeed(batch)
    assert leaks(lab, "results") == set()
    lab.succeed(batch, "--reuse", lab.run)
    assert leaks(lab, "results") == set()
    assert (lab.folder / "results/x").stat().st_mode & 0o044 == 0o044
    lab.succeed(batch | {"vars": [row | {"API_TOKEN": "SEKRETnew"}]}, "--reuse", lab.run)
    assert leaks(lab, "results") == set()


def test_a_shard_without_secrets_stays_readable(lab):
    lab.succeed({"template": task("env"), "vars": [{"DRUG": "paracetamol"}]})
    for path in ("calls/task/0", "calls/task/0/stdout"):
        assert (lab.run / path).stat().st_mode & 0o044 == 0o044


def test_the_submitting_shells_secrets_are_masked_in_the_error_json(lab):
    lab.command.env["API_TOKEN"] = "SEKRETshell"
    assert lab.fail(task('echo "$API_TOKEN"; exit 1'))["task"]["stdout"] == "***\n"


def test_a_tibanna_jobs_input_env_stays_out_of_the_log_bucket(each_lab):
    lab, variables = (
        each_lab,
        {"DB_PASSWORD": "SEKRETtib", "LOGIN": "SEKRETquiet", "GREETING": "good morning"},
    )
    errors = [{"error_type": "Denied", "pattern": "denied: .+"}]
    command = "echo $GREETING; echo denied: $DB_PASSWORD; : 'https://me:SEKRETurl@example.org/'; exit 1"
    entry = lab.fail(job(command, top={"jobid": "j1"}, input_env=variables, custom_errors=errors))["job"]
    assert leaks(lab, "buckets") == set()
    assert entry["errorType"] == "Denied"
    assert lab.read("buckets/my-logs/j1.log").startswith("good morning\ndenied: ***\n")
    assert '"DB_PASSWORD": "***"' in lab.read("buckets/my-logs/j1.run.json")


@pytest.mark.parametrize("code", [0, 1])
def test_a_tibanna_workflows_input_env_stays_private(lab, code):
    lab.put(
        "wdl/w.wdl",
        f"version 1.0\ntask t {{ command <<< echo $DB_PASSWORD; exit {code} >>> }}\nworkflow w {{ call t }}",
    )
    names = {"language": "wdl", "wdl_directory_local": "wdl", "wdl_main_filename": "w.wdl"}
    description = job(None, top={"jobid": "j1"}, input_env={"DB_PASSWORD": "SEKRETtib"}, **names)
    (lab.fail if code else lab.succeed)(description)
    assert leaks(lab, "buckets") == set()
    assert "\n***\n" in lab.read("buckets/my-logs/j1.log")


def test_columns_named_like_the_systems_variables_do_not_break_the_command(each_lab):
    lab = each_lab
    names = ["PATH", "HOME", "TMPDIR", "LD_PRELOAD", "IFS", "BASH_ENV", "SHELLOPTS", "PWD", "LD_BLOCK"]
    trap = lab.put("a.txt", "exit 9\n")
    lab.put("rows.csv", ",".join(names) + "\n" + ",".join([str(trap)] * len(names)) + "\n")
    script = "cat /in/f; mktemp >/dev/null && cd && env | grep 'a.txt$'"
    document = {
        "inputs": [{"url": "{% PATH %}", "path": "/in/f"}],
        "executors": [{"image": IMAGE, "command": ["bash", "-c", script]}],
    }
    lab.succeed(document, "--rows", "rows.csv")
    assert lab.stdout("task") == f"exit 9\nLD_BLOCK={trap}\n"
    assert lab.read(lab.run / "calls/task/0/stderr") == ""
    assert "the column HOME stays out of the environment" in lab.done.stderr


def test_such_a_variable_can_be_set_on_purpose(lab):
    document = task("echo $HOME $LD_LIBRARY_PATH", env={"HOME": "{% HOME %}"})
    lab.succeed({"template": document, "vars": [{"HOME": "/from/row"}]}, "LD_LIBRARY_PATH=/for/all")
    assert lab.stdout("task") == "/from/row /for/all\n"


def test_a_command_that_could_mean_either_is_refused(lab):
    lab.put("rows.tsv", "--env HOME\t--env PATH\nBoston\ta.txt\n")
    done = lab.start(task("PATH=$PATH:/opt/bin; echo $HOME"), "--rows", "rows.tsv", check=2)
    assert "$HOME could mean the system's or the column HOME; rename the column" in done.stderr
    assert "PATH could mean" not in done.stderr
