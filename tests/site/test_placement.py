from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import NodeSettings, Request, Shard
from hpcwdl.scheduler.protocol import Cluster, NodeShape, Partition, Placement
from hpcwdl.site.fitting import satisfies
from hpcwdl.site.loading import load_site
from hpcwdl.site.lookup import cluster_retries, node_settings, override
from hpcwdl.site.placement import Placer
from hpcwdl.site.settings import Site
from hpcwdl.site_commands.check import contradictions, mismatches
from hpcwdl.units import GIB, MIB

HOUR = 3600
PLAIN = NodeShape(16, 64 * GIB, tmp=100 * GIB)
LARGE = NodeShape(48, 512 * GIB, features=("avx512", "ib"))
GPU = NodeShape(8, 64 * GIB, gpus=(("a100", 4),))
PARTITIONS = (
    Partition("scavenge", (PLAIN,), preemptible=True),
    Partition("gpu", (GPU,), max_time=72 * HOUR),
    Partition("whole", (NodeShape(128, 256 * GIB),), max_time=48 * HOUR, exclusive=True),
    Partition("secret", (NodeShape(256, 4096 * GIB),), closed="it is for the groups x"),
    Partition("long", (PLAIN,), max_time=48 * HOUR),
    Partition("short", (PLAIN,), default=True, max_time=HOUR),
    Partition("bigmem", (PLAIN, LARGE), max_time=24 * HOUR),
)
CLUSTER = Cluster("lab", PARTITIONS, 1000, max_job_count=10000)
LAPTOP = Cluster("local", (Partition("local", (NodeShape(2, 8 * GIB),), default=True),), 1000)


def cluster_of(*partitions):
    return replace(CLUSTER, partitions=partitions)


@pytest.fixture
def placer(load):
    return lambda text="", cluster=CLUSTER, **options: Placer(load(text, **options), cluster)


@pytest.mark.parametrize(
    ("asked", "partition"),
    [
        (Request(), "short"),
        (Request(time=2 * HOUR), "long"),
        (Request(memory=100 * GIB), "bigmem"),
        (Request(constraint="avx512&ib"), "bigmem"),
        (Request(cpu=100), "whole"),
        (Request(gpus=1), "gpu"),
        (Request(time=60 * HOUR), "gpu"),
        (Request(time=100 * HOUR), "scavenge"),
        (Request(partition="scavenge"), "scavenge"),
        (Request(partition="gone,short,long", time=2 * HOUR), "long"),
    ],
)
def test_with_no_site_file_an_ordinary_partition_that_fits_comes_first(placer, asked, partition):
    assert placer().place(asked).partition == partition


def test_a_task_of_unknown_length_avoids_a_debugging_queue(placer):
    cluster = cluster_of(Partition("debug", (GPU,), max_time=600), PARTITIONS[1])
    assert placer(cluster=cluster).place(Request(gpus=1)).partition == "gpu"


def test_defaults_floor_and_rounding(placer):
    assert placer().place(Request()) == Placement("short", 1, 2 * GIB)
    assert placer().place(Request(memory=1000, time=61)) == Placement("short", 1, 256 * MIB, 120)
    assert placer().place(Request(memory=10**9)).memory == 954 * MIB


def test_only_listed_partitions_are_used_and_in_order(placer):
    listed = placer("[partitions.whole]\n[partitions.short]")
    assert listed.place(Request()).partition == "whole"
    assert listed.place(Request(partition="gpu")).partition == "gpu"
    with pytest.raises(ShardError, match="no GPUs"):
        listed.place(Request(gpus=1))


def test_who_chooses_partition_account_and_qos(placer, monkeypatch):
    def chosen(placer, asked):
        placement = placer.place(asked)
        return placement.partition, placement.account, placement.qos

    for name, value in {"PARTITION": "long", "ACCOUNT": "env", "QOS": "env"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    own = Request(partition="bigmem", account="task", qos="task")
    text = '[partitions.short]\n[partitions.gpu]\naccount = "gpu"'
    assert chosen(placer(text), Request()) == ("long", "env", "env")
    assert chosen(placer(text), Request(gpus=1)) == ("gpu", "gpu", "env")
    assert chosen(placer(text), own) == ("bigmem", "task", "task")
    assert chosen(placer(text, partition="gpu", account="typed", qos="typed"), own) == (
        "gpu",
        "typed",
        "typed",
    )


def test_the_time_option_is_for_tasks_that_give_none(placer):
    typed = placer('partitions.long.default_time = "5h"', time=2 * HOUR)
    assert [typed.place(Request(time=time)).time for time in (None, 60)] == [2 * HOUR, 60]
    with pytest.raises(ShardError, match="2h"):
        placer(time=2 * HOUR, partition="short").place(Request())


def test_site_defaults_apply_but_never_make_a_task_fit_nowhere(placer):
    site = placer('[defaults]\ntime = "2h"\nmemory = "100G"')
    assert site.place(Request()) == Placement("bigmem", 1, 100 * GIB, 2 * HOUR)
    assert site.place(Request(partition="short")) == Placement("short", 1, 64 * GIB, HOUR)


def test_a_partition_s_default_time_is_asked_for_by_name(placer):
    cluster = cluster_of(Partition("p", (PLAIN,), max_time=2 * HOUR, default_time=HOUR))
    assert placer(cluster=cluster).place(Request()).time == HOUR
    assert placer('limits.max_time = "10m"', cluster).place(Request()).time == 600


def test_a_site_time_limit_binds_tasks_that_give_no_time(placer):
    assert placer('limits.max_time = "10m"').place(Request()).time == 600
    assert placer('limits.max_time = "10h"').place(Request()).time is None


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (
            Request(cpu=200),
            "hold 200 CPUs and 2 GiB: .*whole offers at most 128 CPUs.*secret is closed to you",
        ),
        (Request(cpu=100, memory=300 * GIB), "bigmem offers at most 48 CPUs, 512 GiB and 1d;"),
        (Request(gpus=1, gpu_type="h100"), r"of type h100 \(its types: a100\)"),
        (Request(constraint="arm"), "no node with the features arm"),
        (Request(partition="shrot"), "no partition 'shrot' .*did you mean 'short'"),
        (Request(partition="secret"), "secret is closed to you: it is for the groups x"),
        (Request(account="a\n#SBATCH --wait"), "is not a name"),
    ],
)
def test_refusals(placer, asked, message):
    with pytest.raises(ShardError, match=message) as refusal:
        placer().place(asked)
    assert refusal.value.error_type is ErrorType.SUBMIT


def test_clamping_keeps_as_much_as_it_can(placer):
    asked = Request(memory=1024 * GIB)
    assert (
        placer("limits.clamp = true").place(asked)
        == placer().place(asked, clamp=True)
        == Placement("bigmem", 1, 512 * GIB)
    )
    assert placer().place(Request(gpus=8), clamp=True).gpus == 4
    assert placer("[partitions.short]\nclamp = true\nmax_cpu = 4").place(Request(cpu=9)).cpu == 4
    with pytest.raises(ShardError):
        placer().place(Request(gpus=1, partition="short"), clamp=True)


def test_the_preemptible_partition_is_for_those_who_ask(placer):
    site = placer("[partitions.scavenge]\npreemptible = true\n[partitions.short]\n[partitions.gpu]")
    assert site.place(Request(), preemptible=True) == Placement("scavenge", 1, 2 * GIB, preemptible=True)
    assert site.place(Request()).partition == "short"
    assert site.place(Request(gpus=1), preemptible=True).partition == "gpu"
    assert placer().place(Request(), preemptible=True).partition == "short"


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ("A100", "a100"),
        ("nvidia-tesla-a100", "a100"),
        ("nvidia-tesla-t4", None),
        ("big", "a100"),
        ("k80", None),
        ("", None),
    ],
)
def test_gpu_types(placer, asked, given):
    site = placer('gpu_types = {big = "a100", K80 = ""}')
    assert site.place(Request(gpus=2, gpu_type=asked)) == Placement("gpu", 1, 2 * GIB, gpus=2, gpu_type=given)


def test_a_partition_s_settings_go_over_the_site_s(placer):
    site = placer("""
        slurm = {sbatch_options = ["--nice"], memory_option = "none", request_tmp = true}
        defaults = {qos = "all", constraint = "ib"}
        [partitions.long]
        sbatch_options = ["--comment=x"]
        memory_option = "mem-per-cpu"
        gpu_option = "gpus"
        constraint = ""
        default_cpu = 3
        min_memory = "3G"
    """)
    assert site.place(Request(disks=(("", GIB), ("/a", 1)))) == Placement(
        "long", 3, 3 * GIB, tmp=GIB + MIB, qos="all", memory_option="mem-per-cpu", gpu_option="gpus",
        options=("--nice", "--comment=x"),
    )  # fmt: skip
    with pytest.raises(ShardError, match="100 GiB of disk"):
        site.place(Request(disks=(("", 200 * GIB),)))


def test_the_site_s_gres_does_not_displace_gpus(placer):
    assert (
        placer('slurm.sbatch_options = ["--gres=ssd:1"]').place(Request(gpus=1)).gpu_option == "gpus-per-node"
    )


def test_nodes_that_report_no_memory_are_asked_for_none(placer):
    placement = placer(cluster=cluster_of(Partition("p", (NodeShape(4, MIB),)))).place(
        Request(memory=8 * GIB)
    )
    assert (placement.memory, placement.memory_option) == (8 * GIB, "none")


def test_a_needed_qos_is_supplied_but_another_account_is_the_user_s_choice(placer):
    cluster = cluster_of(PARTITIONS[5], replace(PARTITIONS[1], needs_account=("rich",), needs_qos=("gpu",)))
    with pytest.raises(ShardError, match="gpu needs --account rich"):
        placer(cluster=cluster).place(Request(gpus=1))
    assert placer(cluster=cluster, account="rich").place(Request(gpus=1)).qos == "gpu"


def test_locally_slurm_s_choices_are_ignored_and_the_rest_is_cut(placer):
    local = placer('defaults.account = "a"\n[partitions.gpu]', LAPTOP, partition="gpu", time=60)
    asked = Request(cpu=64, memory=99 * GIB, gpus=1, gpu_type="a100", partition="x", constraint="y")
    assert local.place(asked) == Placement("local", 2, 8 * GIB, 60)


def test_helper_jobs_are_small_and_on_a_plain_partition(placer):
    text = 'defaults.cpu = 4\n[partitions.gpu]\n[partitions.whole]\n[partitions.long]\nmax_time = "5m"'
    assert placer(text).place_helper() == Placement("long", 1, 2 * GIB, 300)
    assert placer('helper = {partition = "whole", qos = "q"}').place_helper().qos == "q"
    assert placer(partition="gpu").place_helper().partition == "short"
    with pytest.raises(ShardError, match="helper jobs have nowhere to run"):
        placer('helper.partition = "gone"').place_helper()


def test_explanations(placer):
    assert placer("[partitions.short]\n[partitions.long]").explain(Request(time=2 * HOUR))[:4] == [
        "Goes to long, with 1 CPU, 2 GiB and 2h.",
        "short (listed in the site file): offers at most 16 CPUs, 64 GiB and 1h",
        "long (listed in the site file): chosen",
        "scavenge: is not listed in the site file",
    ]


@given(
    st.builds(
        Request,
        cpu=st.none() | st.integers(1, 200),
        memory=st.none() | st.integers(1, 600 * GIB),
        time=st.none() | st.integers(1, 100 * HOUR),
        gpus=st.sampled_from([0, 0, 1, 5]),
    )
)
def test_a_request_is_placed_whole_exactly_when_some_node_holds_it(asked):
    def holds(partition, size):
        return (size.time or 0) <= (partition.max_time or 10**9) and any(
            (size.cpu or 1) <= shape.cpu
            and (size.memory or 1) <= shape.memory
            and size.gpus <= 4 * len(shape.gpus)
            for shape in partition.shapes
        )

    usable = {partition.name: partition for partition in PARTITIONS if not partition.closed}
    placer = Placer(Site(), CLUSTER)
    cut = placer.place(asked, clamp=True)
    assert holds(usable[cut.partition], cut)
    if any(holds(partition, asked) for partition in usable.values()):
        assert placer.place(asked) == cut
        assert all(
            (getattr(cut, name) or 0) >= (getattr(asked, name) or 0)
            for name in ("cpu", "memory", "time", "gpus")
        )
    else:
        with pytest.raises(ShardError):
            placer.place(asked)


@pytest.mark.parametrize(
    ("constraint", "met"),
    [
        ("a", True),
        ("a&c", False),
        ("a,b", True),
        ("c|b", True),
        ("a|b&c", False),
        ("a|(b&c)", True),
        ("[c|a]&b*1", True),
    ],
)
def test_constraints(constraint, met):
    assert satisfies({"a", "b"}, constraint) is met


def test_the_most_specific_task_override_wins(load):
    site = load("""
        [tasks]
        "wf.first" = {cpu = 8}
        align = {cpu = 4, memory = "1536 MiB"}
        "al*" = {cpu = 2, memory = "1G", time = "30m", max_retries = 0, gpus = 0}
    """)
    shard = Shard(
        "wf.first[0]", "wf.first", "align", "wdl", "t", request=Request(gpus=1, qos="q"), max_retries=3
    )
    changed = override(site, shard)
    assert (changed.request, changed.max_retries) == (Request(8, 1536 * MIB, 1800, qos="q"), 0)
    assert override(site, replace(shard, call="wf.second")).request.cpu == 4
    other = replace(shard, call="wf.sort", name="sort")
    assert override(site, other) is other


def test_node_settings(load):
    site = load("""
        node = {setup = "a", modules = ["m"], scratch = "/all"}
        containers = {options = ["-x"], binds = ["/a"]}
        partitions.gpu = {setup = "b", modules = ["cuda"], scratch = "/fast", binds = ["/b"], pack_window = 0, container_runtime = "singularity", cluster_retries = 0}
    """)  # noqa: E501
    assert node_settings(site, "gpu") == NodeSettings(
        "/fast", "a\nb", ("m", "cuda"), "singularity", ("-x",), ("/a", "/b"), 0
    )
    assert node_settings(site, "other") == NodeSettings("/all", "a", ("m",), None, ("-x",), ("/a",))
    assert (cluster_retries(site, "gpu"), cluster_retries(site, "other")) == (0, 3)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('defaults.time = "2h"\nlimits.max_time = "1h"', "defaults.time"),
        ('limits = {min_memory = "2G", max_memory = "1G"}', "limits.min_memory"),
        ('partitions.short.default_time = "2h"', "partitions.short.default_time"),
        ("partitions.gpu.max_gpus = 8", "partitions.gpu.max_gpus"),
        ("defaults.cpu = 999", "defaults.cpu"),
        ("limits.max_submitted_jobs = 20000", "limits.max_submitted_jobs"),
        ('gpu_types.t4 = "h100"', "gpu_types.t4"),
        ('helper.partition = "gone"', "helper.partition"),
        ("tasks.align.cpu = 200", "tasks.align"),
    ],
)
def test_impossible_settings_are_found(load, text, key):
    site = load(text)
    assert [".".join(found.key) for found in (*contradictions(site), *mismatches(site, CLUSTER))] == [key]


CENTRE = cluster_of(
    Partition("standard", (NodeShape(128, 256 * GIB),), exclusive=True),
    Partition("highmem", (NodeShape(128, 1024 * GIB),), exclusive=True),
    PARTITIONS[1],
)


@pytest.mark.parametrize(
    ("name", "cluster", "asked", "expected"),
    [
        ("minimal", CLUSTER, Request(), Placement("long", 1, 2 * GIB, 2 * HOUR)),
        ("offline", CLUSTER, Request(), Placement("short", 1, 2 * GIB)),
        ("university", CLUSTER, Request(gpus=1, gpu_type="nvidia-tesla-v100"),
         Placement("gpu", 4, 16 * GIB, 4 * HOUR, 1, "a100", account="lab-gpu")),
        ("university", CLUSTER, Request(preemptible=2),
         Placement("scavenge", 1, 4 * GIB, 4 * HOUR, qos="scavenge", preemptible=True)),
        ("whole-node", CENTRE, Request(memory=500 * GIB),
         Placement("highmem", 1, 500 * GIB, HOUR, memory_option="none", gpu_option="gpus-per-node")),
    ],
)  # fmt: skip
def test_examples(name, cluster, asked, expected):
    site = load_site(Path(__file__).parents[2] / f"site-config/{name}.toml")
    assert Placer(site, cluster).place(asked, preemptible=asked.preemptible > 0) == expected
    assert [*contradictions(site), *mismatches(site, cluster)] == []
