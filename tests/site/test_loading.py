import re
from pathlib import Path

import msgspec
import pytest
import tomli
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.errors import BadInput
from hpcwdl.site.loading import load_site
from hpcwdl.site.settings import Overrides, PartitionSettings, Site, TaskOverride
from hpcwdl.site.site_file import show_text
from hpcwdl.site_commands.show import list_settings, show_settings
from hpcwdl.units import GIB

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(ROOT.glob("site-config/*.toml"))


def test_no_file_gives_the_built_in_settings():
    assert load_site() == Site()


def test_each_layer_beats_those_before_it(write, monkeypatch):
    def in_force(*arguments):
        [line] = [line for line in show_settings(*arguments) if line.startswith("defaults.account")]
        return load_site(*arguments).defaults.account, line.partition("# ")[2]

    def layer(name):
        return write(f'\n[defaults]\naccount = "{name[:3]}"', name)

    path = layer("etc.toml")
    assert in_force() == ("etc", f"{path}, line 3")
    monkeypatch.setenv("HPCWDL_SITE", str(path := layer("variable.toml")))
    assert in_force() == ("var", f"{path}, line 3")
    path = layer("config/hpcwdl/site.toml")
    assert in_force() == ("con", f"{path}, line 3")
    monkeypatch.setenv("SBATCH_ACCOUNT", "mine")
    assert in_force() == ("mine", "$SBATCH_ACCOUNT")
    assert in_force(path := layer("given.toml")) == ("giv", f"{path}, line 3")
    assert in_force(path, Overrides(account="typed")) == ("typed", "--account")


def test_tables_merge_by_key_and_lists_are_replaced(write, load):
    write(
        '[containers]\noptions = ["-a"]\noffline = true\n[partitions.a]\nqos = "q"\n[partitions.b]',
        "etc.toml",
    )
    site = load('[containers]\noptions = ["-b"]\n[partitions.a]\naccount = "x"')
    assert (site.containers.options, site.containers.offline) == (["-b"], True)
    assert site.partitions["a"] == PartitionSettings(account="x", qos="q")


@pytest.mark.parametrize(("later", "order"), [("c", "abc"), ("ca", "cba"), ("d", "abcd"), ("da", "dbca")])
def test_a_later_file_reorders_only_the_partitions_it_names(write, load, later, order):
    write("[partitions.a]\n[partitions.b]\n[partitions.c]", "etc.toml")
    assert "".join(load("".join(f"[partitions.{name}]\n" for name in later)).partitions) == order


def test_a_missing_named_file_is_an_error(monkeypatch, tmp_path):
    with pytest.raises(BadInput, match=r"gone\.toml: cannot be read"):
        load_site(tmp_path / "gone.toml")
    monkeypatch.setenv("HPCWDL_SITE", "gone.toml")
    with pytest.raises(BadInput, match=r"\$HPCWDL_SITE names gone\.toml"):
        load_site()


def test_units(load):
    site = load(
        '[defaults]\nmemory = "1.5G"\ntime = "1-12:00:00"\n[helper]\ntime = 00:30:00\n[node]\nlinger = 0'
    )
    assert (site.defaults.memory, site.defaults.time) == (1.5 * GIB, 36 * 3600)
    assert (site.helper.time, site.node.linger) == (1800, 0)


def test_paths_resolve_against_their_file(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("PROJECT", "/project")
    text = """
        templates = "jinja"
        notify = "bin/tell 'a b'"
        node.scratch = "$LOCAL/tmp"
        buckets = {a = "~/a", b = "s3://b/c", c = "file:///c"}
        [containers]
        runtime = "apptainer"
        cache = "${PROJECT}/images"
        binds = ["../ref:/ref:ro"]
        images = {"u:1" = "u.sif"}
    """
    site = load_site(write(text, "conf/site.toml"))
    here = tmp_path / "conf"
    assert (site.templates, site.notify) == (f"{here}/jinja", [f"{here}/bin/tell", "a b"])
    assert (site.node.scratch, site.buckets) == (
        "$LOCAL/tmp",
        {"a": "/home/me/a", "b": "s3://b/c", "c": "/c"},
    )
    assert (site.containers.runtime, site.containers.cache) == ("apptainer", "/project/images")
    assert (site.containers.binds, site.containers.images) == (
        [f"{tmp_path}/ref:/ref:ro"],
        {"u:1": f"{here}/u.sif"},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n[limits]\nmax_cpus = 5", "line 3: unknown key limits.max_cpus; did you mean 'max_cpu'"),
        ('[partitions."a.b"]\nacount = "x"', 'line 2: unknown key partitions."a.b".acount; did you mean'),
        ("[partition.gpu]", "line 1: unknown key partition; did you mean 'partitions'"),
        ('[partitions.gpu]\ntime = "1h"', "did you mean 'default_time'"),
        ('[defaults]\nscratch = "/x"', "it belongs under [node]"),
        ('[defaults]\nexecutor = "local"', "it belongs at the top"),
        ('[overrides]\npartition = "x"', "unknown key overrides"),
        ("[tasks.wf.align]\ncpu = 2", 'in quotes: [tasks."wf.align"]'),
        ('[node]\nsetup = """\nlinger = 1\n"""\nlinger = 1', "line 5: node.linger: 1 has no unit"),
        ("defaults.memory = 4096", 'write it like "4096M"'),
        ('defaults.time = "soon"', "is not a duration"),
        ('defaults.time = "0m"', "must be more than 0"),
        ('defaults.memory = "1e99T"', "is too large"),
        ("defaults.cpu = true", "is not a whole number"),
        ("retries.cluster = -1", "cannot be negative"),
        ('helper.enabled = "no"', "is not true or false"),
        ('executor = "pbs"', "is not one of 'local', 'slurm'"),
        ('containers.options = "--userns"', "must be a list; write ['--userns']"),
        ('containers.cache = "$NOT_SET_ANYWHERE/x"', "which is not set"),
        ('containers.binds = ["/a:b"]', "is not a bind"),
        ('partitions = ["a"]', "must be a section"),
        ("[instance_types.x]\ncpu = 2", "needs memory"),
        ('[[custom_errors]]\nerror_type = "X"\npattern = "("', "is not a regular expression"),
        ('defaults.account = "a\\n#SBATCH --wait"', "is not a name"),
        ('[partitions."a\\nb"]', "is not a name"),
        ('slurm.sbatch_options = ["--comment=a\\nrm x"]', "on one line"),
        ('slurm.sbatch_options = ["-a 1-3"]', "not one long option"),
        ('slurm.sbatch_options = ["--arr=1-3"]', "--array would interfere"),
        ('partitions.a.sbatch_options = ["--wait"]', "--wait would interfere"),
        ('slurm.sbatch_options = ["--qos=x"]', "set qos instead"),
        ('slurm.sbatch_options = ["--gres=ssd:1,gpu:1"]', "GPUs are asked for by each task"),
        ("[defaults\n", "is not valid TOML"),
        pytest.param("a = " + "[" * 5000, "is not valid TOML", id="deep"),
    ],
)  # fmt: skip
def test_faults(load, text, message):
    with pytest.raises(BadInput, match=rf"site\.toml.*{re.escape(message)}"):
        load(text)


def test_all_faults_are_named_at_once(load, monkeypatch):
    monkeypatch.setenv("SBATCH_QOS", "a b")
    with pytest.raises(BadInput) as refusal:
        load("one = 1\ntwo = 2", account="x\ny", time=0)
    assert len(str(refusal.value).splitlines()) == 5


def test_ordinary_sbatch_options_pass(load):
    options = ["--exclusive", "--exclude=n1", "--comment=a b", "--gres=lscratch:10", "--nice", "--tmp=1G"]
    assert load(f"slurm.sbatch_options = {options}").slurm.sbatch_options == options


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_examples_survive_freezing_and_site_show(example, load):
    site = load_site(example, Overrides(account="a", time=60))
    frozen = msgspec.json.decode(msgspec.json.encode(site), type=Site)
    assert (frozen, list(frozen.partitions)) == (site, list(site.partitions))
    assert load("\n".join(show_settings(example))) == load_site(example)


@given(st.text(st.characters(codec="utf-8")))
def test_any_text_is_written_as_toml(text):
    assert tomli.loads(f"a = {show_text(text)}") == {"a": text}


def test_the_manual_names_every_key():
    manual = (ROOT / "docs/site.md").read_text()
    keys = {key[-1] for key, _ in list_settings(Site())}
    keys |= {*PartitionSettings.__struct_fields__, *TaskOverride.__struct_fields__}
    assert [key for key in keys if not re.search(rf"[`.\[]{key}[`.\]]", manual)] == []
