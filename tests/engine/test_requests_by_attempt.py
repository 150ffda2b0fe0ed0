"""WDL 1.3 lets a task compute each attempt's request. On real Slurm."""

import json

HOG = "python3 -c 'import time; x = bytearray(b\"x\") * (350 << 20); time.sleep(4)'"
SAYS = "~{task.attempt} ~{task.cpu} ~{task.memory / 1048576} ~{task.previous.memory} ~{task.previous.cpu}"
GROWING = 'memory: "~{select_first([task.previous.memory, 0]) / 1048576 + 300} MiB"'


def write(tmp_path, command, requirements, declarations=""):
    (tmp_path / "t.wdl").write_text(
        f"""version 1.3
        task t {{
          {declarations}
          command <<< {command} >>>
          requirements {{ {requirements} }}
          output {{ String said = read_string(stdout())  Int retries = task.max_retries }}
        }}"""
    )
    return "submit", tmp_path / "t.wdl", "--wait"


def test_each_attempt_gets_what_its_author_computes(hpcwdl, slurm, tmp_path):
    command = f"[ ~{{task.attempt}} = 2 ] && echo {SAYS} ~{{threads}} ~{{wdl.runtime.cpu}}"
    submit = write(
        tmp_path, command, f"cpu: threads {GROWING} max_retries: 2", "Int threads = task.attempt + 1"
    )
    said = f"2 3.000000 900 {600 << 20} 2.000000 3 3"
    assert json.loads(hpcwdl(*submit).stdout) == {"t.said": said, "t.retries": 2}


def test_computed_memory_is_not_doubled_and_fixed_memory_is(hpcwdl, slurm, tmp_path):
    command = f"{HOG}; echo ~{{task.attempt}} ~{{task.memory / 1048576}} ~{{task.cpu}}"
    computed = 'memory: if task.attempt == 0 then "256 MiB" else "700 MiB"  max_retries: 1'
    first = hpcwdl.popen(*write(tmp_path, command, computed))
    (tmp_path / "fixed").mkdir()
    fixed = hpcwdl(
        *write(tmp_path / "fixed", command, 'memory: "256 MiB" cpu: task.attempt + 1 max_retries: 1')
    )
    assert json.loads(fixed.stdout)["t.said"] == "1 512 2.000000"
    assert json.loads(first.communicate(timeout=120)[0])["t.said"] == "1 700 1.000000"


def test_resubmit_goes_on_from_the_last_attempt_unless_it_is_given_a_size(hpcwdl, slurm, tmp_path):
    hpcwdl(*write(tmp_path, f"echo {SAYS}; [ ~{{task.attempt}} = 2 ]", GROWING), check=1)
    (entry,) = json.loads(hpcwdl("resubmit", "--wait", check=1).stdout)["tasks"].values()
    assert entry["stdout"] == f"1 1.000000 600 {300 << 20} 1.000000\n"
    done = hpcwdl("resubmit", "--wait", "--memory", "1G")
    assert json.loads(done.stdout)["t.said"] == f"2 1.000000 1024 {600 << 20} 1.000000"


def test_a_retry_may_name_another_image(hpcwdl, slurm, registry, tmp_path):
    first, second = (registry.push(f"by-attempt/{name}:1", env=[f"WHICH={name}"])[0] for name in ("a", "b"))
    command = "echo $WHICH ~{task.previous.container}; [ $WHICH = b ]"
    images = f'container: if task.attempt == 0 then "{first}" else "{second}"  max_retries: 1'
    (tmp_path / "site.toml").write_text('[containers]\npull_options = ["--no-https"]')
    done = hpcwdl(*write(tmp_path, command, images), env={"HPCWDL_SITE": tmp_path / "site.toml"})
    assert json.loads(done.stdout)["t.said"] == f"b docker://{first}"


def test_a_retry_that_could_not_be_made_does_not_stop_the_first_attempt(hpcwdl, slurm, registry, tmp_path):
    image = registry.push("by-attempt/first:1")[0]
    images = f'container: ["{image}", "{image}-absent"][task.attempt]  max_retries: 2'
    (tmp_path / "site.toml").write_text('[containers]\npull_options = ["--no-https"]')
    done = hpcwdl(*write(tmp_path, "echo done", images), env={"HPCWDL_SITE": tmp_path / "site.toml"})
    assert json.loads(done.stdout)["t.said"] == "done"


def test_beyond_its_list_of_sizes_a_task_repeats_its_last_attempt(hpcwdl, slurm, tmp_path):
    command = f"echo ~{{task.attempt}} ~{{size}} ~{{task.memory / 1048576}}; [ -e {tmp_path}/mended ]"
    sizes = "Int size = [300, 400][task.attempt]"
    hpcwdl(*write(tmp_path, command, 'memory: "~{size} MiB"  max_retries: 1', sizes), check=1)
    (tmp_path / "mended").touch()
    assert json.loads(hpcwdl("resubmit", "--wait").stdout)["t.said"] == "1 400 400"
