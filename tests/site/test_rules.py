"""From Slurm's records to a placement: limits, rights, odd partitions, and when sbatch is asked."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.errors import ShardError
from hpcwdl.model import Request
from hpcwdl.scheduler.cluster import User, survey
from hpcwdl.scheduler.protocol import Full, Placement, Refused
from hpcwdl.scheduler.rights import QOS_FIELDS, read_bounds, read_rights
from hpcwdl.scheduler.sbatch import Submitter
from hpcwdl.site.admission import add_slurm_answers
from hpcwdl.site.placement import Placer
from hpcwdl.site.sbatch_check import SbatchCheck
from hpcwdl.units import GIB, MIB

NO_SUCH_NODE = Refused("Requested node configuration is not available")


def describe(qos=(), account=None, user=None, config=None, nodes=(), reserved=(), **rules):
    """The partitions short (the default), long and gpu, for ann of the accounts lab (default) and rich."""
    records = {"short": {"Default": "YES"}, "long": {}, "gpu": {}}
    records = {name: {**records.get(name, {}), **rules.get(name, {})} for name in records | rules}
    qos = [{"Name": name, **limits} for name, limits in ({"normal": {}} | dict(qos)).items()]
    associations = [
        {"Account": "root"},
        {"Account": "faculty", "ParentAccount": "root(1)"},
        {"Account": "lab", "ParentAccount": "faculty(2)", **(account or {})},
        {"Account": "rich", "ParentAccount": "root(1)"},
        {"Account": "lab", "UserName": "ann(9)", "DefAssoc": "Yes", **(user or {})},
        {"Account": "rich", "UserName": "ann(9)"},
    ]
    grants = [{"Account": name, "QOS": ",".join(row["Name"] for row in qos)} for name in ("lab", "rich")]
    plain = {"CPUTot": "16", "RealMemory": "64000"}
    listed = nodes and [{**plain, **node} for node in nodes]
    usual = [
        {**plain, "NodeName": "c1", "Partitions": ",".join(records.keys() - {"gpu"})},
        {**plain, "NodeName": "g1", "Partitions": "gpu", "Gres": "gpu:a100:4"},
    ]
    return survey(
        {"AccountingStorageEnforce": "associations,limits,qos", "SLURM_VERSION": "24.11.5", **(config or {})},
        [{"PartitionName": name, **record} for name, record in records.items()],
        usual if nodes == () else listed,
        User("ann", frozenset({"bio"})),
        read_rights("ann", associations, grants, qos),
        reserved,
    )


class Sbatch:
    """`answer` gives the partition that a placement would get, or the error."""

    def __init__(self, answer=lambda placement: placement.partition):
        self.answer, self.asked = answer, []
        self.directives = Submitter({}).directives

    def test(self, job):
        self.asked.append(job.placement)
        if isinstance(answer := self.answer(job.placement), Exception):
            raise answer
        return answer


@pytest.fixture
def placer(load):
    def placer(cluster, text="", sbatch=None, **options):
        site = load(text, **options)
        return Placer(site, cluster, SbatchCheck(site, sbatch or Sbatch()))

    return placer


@pytest.mark.parametrize(
    ("facts", "asked", "message"),
    [
        ({"qos": {"normal": {"MaxTRESPU": "cpu=4"}}}, Request(cpu=8), r"4 CPUs \(MaxTRESPerUser of the"),
        ({"qos": {"normal": {"GrpTRES": "mem=1.50G"}}}, Request(memory=2 * GIB), r"1.5 GiB \(GrpTRES of"),
        ({"qos": {"normal": {"MaxTRES": "gres/gpu=0"}}}, Request(gpus=1), r"0 GPUs \(MaxTRESPerJob"),
        ({"qos": {"normal": {"MaxTRESPA": "gres/gpu:a100=1"}}}, Request(gpus=2, gpu_type="a100"), "1 a100"),
        ({"qos": {"normal": {"MinTRES": "cpu=4"}}}, Request(), r"at least 4 CPUs \(MinTRESPerJob"),
        ({"qos": {"normal": {"MaxWall": "10:00"}, "other": {}}}, Request(time=3600), r"10m \(MaxWall"),
        ({"user": {"MaxTRESPJ": "mem=1000"}}, Request(memory=GIB), "MaxTRESPerJob of your association"),
        ({"account": {"GrpTRES": "cpu=2(0),mem=N(0)"}}, Request(cpu=3), "GrpTRES of the account lab"),
        ({"account": {"GrpTRESMins": "cpu=0(0)"}}, Request(), "the account lab has GrpTRESMins=0"),
        ({"account": {"GrpJobs": "0(0)"}}, Request(), "lab has GrpJobs=0 and needs --account rich"),
        ({"account": {"GrpSubmitJobs": "0(0)"}, "qos": {"normal": {"MaxSubmitPU": "9"}}}, Request(), "s=0"),
        ({"long": {"DenyQos": "normal"}}, Request(partition="long"), r"QOS normal \(DenyQos=normal\)"),
        ({"long": {"AllowAccounts": "x"}}, Request(partition="long"), r"account lab \(AllowAccounts=x\)"),
        (
            {"qos": {"normal": {"MaxTRESPU": "cpu=4"}}, "long": {"OverSubscribe": "EXCLUSIVE"}},
            Request(partition="long"),
            "gives whole nodes, but allows you at most 4 CPUs",
        ),
    ],
)  # fmt: skip
def test_what_can_never_start_is_refused_by_name_though_sbatch_would_take_it(placer, facts, asked, message):
    with pytest.raises(ShardError, match=message):
        placer(describe(**facts)).place(asked)


def test_another_partition_may_fit(placer):
    limited = describe({"small": {"MaxTRESPU": "cpu=4"}}, short={"QoS": "small"})
    assert [placer(limited).place(Request(cpu=cpu)).partition for cpu in (4, 5)] == ["short", "long"]
    picky = describe({"Odd": {}}, short={"AllowQos": "normal"}, long={"AllowQos": "odd"})
    assert placer(picky, qos="ODD").place(Request()).partition == "long"


def test_which_limit_is_in_force(placer):
    qos = {"own": {"MaxTRES": "cpu=8"}, "normal": {"MaxTRES": "cpu=4"}}
    qos["over"] = {"MaxTRES": "cpu=12", "Flags": "OverPartQOS"}
    cluster = describe(qos, user={"MaxTRESPJ": "cpu=2"}, short={"QoS": "own"})
    most = [
        placer(cluster).place(Request(cpu=99, partition=partition, qos=name), clamp=True).cpu
        for partition, name in (("short", None), ("long", None), ("short", "over"))
    ]
    assert most == [8, 4, 12]
    unenforced = describe(qos, config={"AccountingStorageEnforce": "associations"})
    assert placer(unenforced).place(Request(cpu=16)).partition == "short"


@given(st.integers(1, 2**20), st.sampled_from([("", MIB), ("M", MIB), ("G", GIB), ("T", 1024 * GIB)]))
def test_reading_amounts(count, unit):
    row = {"MaxTRES": f"billing=7,cpu={count},gres/gpumem=3,mem={count}{unit[0]},license/x=0"}
    found = read_bounds(row, QOS_FIELDS, "")
    assert [(each.resource, each.amount) for each in found] == [("cpu", count), ("memory", count * unit[1])]


@pytest.mark.parametrize(("release", "partition"), [("22.05.8", "long"), ("23.02.0", "short")])
def test_an_account_is_admitted_through_its_parent_from_23_02(placer, release, partition):
    cluster = describe(config={"SLURM_VERSION": release}, short={"AllowAccounts": "faculty"})
    assert placer(cluster).place(Request()).partition == partition


@pytest.mark.parametrize("state", ["DOWN", "DRAIN", "INACTIVE"])
def test_a_paused_partition_is_waited_for_unless_another_fits(placer, state):
    paused = placer(describe(short={"State": state}, gpu={"State": state}))
    asked = (Request(), Request(gpus=1), Request(partition="short"))
    assert [paused.place(each).partition for each in asked] == ["long", "gpu", "short"]


def test_hidden_and_reserved_partitions_are_never_chosen_unasked(placer):
    hour = {"MaxTime": "01:00:00"}
    cluster = describe(short=hour, long=hour, gpu=hour, admin={"Hidden": "YES"}, course={"ReqResv": "YES"})
    with pytest.raises(ShardError, match=r"admin is hidden.*course needs --reservation"):
        placer(cluster).place(Request(time=7200))
    assert placer(cluster, partition="admin").place(Request(time=7200)).partition == "admin"
    assert placer(cluster, reservation="r").place(Request(time=7200)).partition == "course"


def test_a_reservation_leads_to_its_nodes_and_the_helper_does_without(placer):
    reserved = placer(describe(reserved=["g1"]), reservation="r")
    task, helper = reserved.place(Request()), reserved.place_helper()
    assert [(each.partition, each.reservation) for each in (task, helper)] == [("gpu", "r"), ("short", None)]


def test_a_model_s_name_never_means_a_slice(placer):
    def gpus(gres):
        return placer(describe(nodes=[{"NodeName": "g1", "Partitions": "gpu", "Gres": gres}]))

    mixed, sliced = gpus("gpu:a100_1g.10gb:14,gpu:a100_80gb:2"), gpus("gpu:a100_1g.10gb:14")
    for name in ("a100", "nvidia-tesla-a100", "nvidia-tesla-t4"):
        assert mixed.place(Request(gpus=1, gpu_type=name)).gpu_type == "a100_80gb"
        with pytest.raises(ShardError, match=r"its types: a100_1g.10gb"):
            sliced.place(Request(gpus=1, gpu_type=name))
    assert sliced.place(Request(gpus=1, gpu_type="a100_1g.10gb")).gpu_type == "a100_1g.10gb"


def test_gpus_that_slurm_does_not_count(placer):
    def nodes(partition):
        return describe(nodes=[{"NodeName": "c1", "Partitions": "short"}, {"Partitions": partition}])

    found = placer(nodes("gpu")).place(Request(gpus=1))
    assert (found.partition, found.gpus, found.gpu_option) == ("gpu", 1, "none")
    with pytest.raises(ShardError, match='gpu_option = "none"'):
        placer(nodes("long"), sbatch=Sbatch(lambda _: Refused("no"))).place(Request(gpus=1))
    told = placer(nodes("long"), '[partitions.short]\n[partitions.long]\ngpu_option = "none"')
    assert told.place(Request(gpus=1)).partition == "long"


def test_nodes_of_another_architecture(placer):
    nodes = [
        {"NodeName": "a1", "Partitions": "short,long", "Arch": "other"},
        {"NodeName": "c1", "Partitions": "long", "Arch": os.uname().machine},
    ]
    found = placer(describe(nodes=nodes)).place(Request())
    assert (found.partition, found.excluded_nodes) == ("long", ("a1",))
    with pytest.raises(ShardError, match="its nodes are other"):
        placer(describe(nodes=nodes)).place(Request(partition="short"))


def test_sbatch_is_asked_only_where_our_reading_says_no(placer):
    cluster, sbatch = describe(long={"AllowGroups": "chem"}), Sbatch()
    assert placer(cluster, sbatch=sbatch).place(Request()).partition == "short"
    assert sbatch.asked == []
    assert placer(cluster, sbatch=sbatch).place(Request(partition="long")).partition == "long"
    with pytest.raises(ShardError, match=r"for the groups chem \(sbatch says: not you\)"):
        placer(cluster, sbatch=Sbatch(lambda _: Refused("not you"))).place(Request(partition="long"))


def test_with_private_nodes_sbatch_finds_the_partition(placer):
    def answer(placement):
        is_drained = placement.partition == "long"
        fits = placement.cpu <= 16 and (placement.partition == "gpu" or not placement.gpus)
        return placement.partition if fits and not is_drained else NO_SUCH_NODE

    private = placer(describe(nodes=None), sbatch=Sbatch(answer))
    asked = (Request(), Request(gpus=1), Request(partition="long"))
    assert [private.place(each).partition for each in asked] == ["short", "gpu", "long"]
    with pytest.raises(ShardError, match=r"short refuses it .Requested node configuration"):
        private.place(Request(cpu=17, partition="short"))


def test_the_limits_of_the_partition_that_a_plugin_chooses_apply(placer):
    cluster = describe(short={"MaxTime": "01:00:00"})
    routed = placer(cluster, "slurm.name_partition = false", Sbatch(lambda _: "short"))
    found = routed.place(Request(cpu=2))
    assert (found.partition, found.names_partition, found.cpu) == ("short", False, 2)
    with pytest.raises(ShardError, match=r"it would go to short, which offers at most .*1h"):
        routed.place(Request(time=7200))
    with pytest.raises(ShardError, match=r": Slurm refuses it \(not today\)"):
        placer(cluster, "slurm.name_partition = false", Sbatch(lambda _: Refused("not today"))).place(
            Request()
        )


ONLY_NORMAL = {"AllowQos": "normal"}
GPU_MINIMUM = {"MinTRES": "gres/gpu=1"}


@pytest.mark.parametrize(
    ("facts", "options", "expected"),
    [
        ({"qos": {"q": {}}}, {"qos": "q", "account": "rich"}, ("short", "rich", "q", 0)),
        ({"qos": {"q": {}}, "short": ONLY_NORMAL, "long": ONLY_NORMAL}, {"qos": "q"},
         ("short", None, None, 0)),
        ({"short": {"DenyAccounts": "rich"}, "long": {"DenyAccounts": "rich"}}, {"account": "rich"},
         ("short", None, None, 0)),
        ({"qos": {"q": GPU_MINIMUM}}, {"qos": "q", "account": "rich"}, ("short", "rich", None, 0)),
        ({"qos": {"q": GPU_MINIMUM, "normal": {"GrpJobs": "0"}}}, {"qos": "q"}, ("gpu", None, "q", 1)),
    ],
)  # fmt: skip
def test_the_helper_job_finds_a_way_in(placer, facts, options, expected):
    found = placer(describe(**facts), partition="gpu", **options).place_helper()
    assert (found.partition, found.account, found.qos, found.gpus) == expected


@pytest.fixture
def settled(load):
    def settled(answer, asked=None):
        site, cluster, sbatch = load(), describe(), Sbatch(answer)
        site, why = add_slurm_answers(site, cluster, SbatchCheck(site, sbatch), [asked or Request()])
        return why or Placer(site, cluster).place_helper(), len(sbatch.asked)

    return settled


def test_an_ordinary_submission_asks_sbatch_once_even_under_a_full_quota(settled):
    for answer in ("short", Full("AssocMaxSubmitJobLimit")):
        helper, questions = settled(lambda _, answer=answer: answer)
        assert (helper.partition, questions) == ("short", 1)


def test_the_script_that_sbatch_checks_has_what_the_site_s_template_adds(load, write):
    added = (
        '{% extends "hpcwdl/NAME" %}{% block directives %}{{ super() }}#SBATCH --comment=x\n{% endblock %}'
    )
    for name in ("array.sbatch.j2", "helper.sbatch.j2"):
        folder = write(added.replace("NAME", name), f"templates/{name}").parent
    sbatch = Sbatch()
    sbatch.test = lambda job: "short" if "--comment=x" in Path(job.script).read_text() else ""
    sbatch = SbatchCheck(load(f'templates = "{folder}"'), sbatch)
    found = [sbatch.ask(Placement("short", 1, GIB), helper=helper) for helper in (False, True)]
    assert [verdict.partition for verdict in found] == ["short", "short"]


def test_the_next_way_is_tried_when_sbatch_refuses_a_helper_job(settled):
    helper, _ = settled(lambda each: "gpu" if each.gpus else Refused("GPU jobs only"), Request(gpus=1))
    assert (helper.partition, helper.gpus) == ("gpu", 1)
    helper, _ = settled(lambda each: Refused("name none") if each.names_partition else "long")
    assert not helper.names_partition
    why, _ = settled(lambda each: "short" if each.cpu > 1 else Refused("too small"), Request(cpu=2))
    assert why == "Slurm refuses helper jobs on short, long, gpu: too small"
