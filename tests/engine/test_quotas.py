import pytest
from support.cluster import USER, until
from support.trial import Trial, numbers

NO_PACKING = "[node]\npack_window = 0\n"


@pytest.fixture
def strict(hpcwdl, make_cluster):
    cluster = make_cluster(accounting=True)
    cluster.add_user(MaxSubmitJobs=4, MaxJobs=1)
    hpcwdl.on(cluster)
    return cluster


def test_two_runs_finish_unattended_under_a_tiny_quota(hpcwdl, strict, tmp_path):
    trials = [Trial(hpcwdl, tmp_path, name) for name in ("first", "second")]
    for trial in trials:
        hpcwdl(*trial.write(60, chained=True))
    for trial in trials:
        trial.await_end(200)
        assert trial.said() == numbers(60, "!")
    until(lambda: not strict.jobs(), "the jobs to go", 20)


def test_a_run_submitted_into_a_full_quota_starts_later(hpcwdl, strict, trial):
    others = strict.run("sbatch", "--parsable", "-H", "-a", "0-3", "--wrap", "true").strip()
    assert "quota is full" in hpcwdl(*trial.write(3)).stderr
    strict.run("scancel", others)
    trial.await_end()
    assert trial.said() == numbers(3)


def test_a_permanent_refusal_comes_at_once_in_slurms_words(hpcwdl, strict, trial):
    done = hpcwdl(*trial.write(3), "--account", "nobodys", check=2)
    assert "Invalid account" in done.stderr
    assert not trial.run.exists()
    assert not strict.jobs()


def test_a_limit_that_cannot_be_read_is_found_by_trying(hpcwdl, make_cluster, trial):
    cluster = make_cluster(accounting=True)
    cluster.run("sacctmgr", "-i", "modify", "account", "lab", "set", "GrpSubmitJobs=5")
    until(lambda: "GrpSubmitJobs=5" in cluster.run("scontrol", "show", "assoc_mgr"), "the limit")
    hpcwdl.on(cluster)
    hpcwdl(*trial.write(30))
    trial.await_end()
    assert trial.said() == numbers(30)


def test_the_sites_limit_counts_helper_jobs_too(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(9, site=f"{NO_PACKING}[limits]\nmax_submitted_jobs = 6\n"))
    counts = []
    until(
        lambda: counts.append(len(slurm.jobs())) or (trial.run / "outputs.json").exists(),
        "the run to end",
        150,
    )
    assert trial.said() == numbers(9)
    assert 3 <= max(counts) <= 6


def test_a_small_job_table_means_submitting_in_parts(hpcwdl, make_cluster, trial):
    hpcwdl.on(make_cluster("MaxJobCount=20"))
    hpcwdl(*trial.write(200), "--wait")
    assert trial.said() == numbers(200)


def test_a_quota_of_two_is_enough(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(5, site="[limits]\nmax_submitted_jobs = 2\n"))
    trial.await_end(250)
    assert trial.said() == numbers(5)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_helper_jobs_never_fill_a_quota_by_themselves(hpcwdl, strict, tmp_path):
    trials = [Trial(hpcwdl, tmp_path, f"run{number}") for number in range(4)]
    for trial in trials:
        hpcwdl(*trial.write(4, "sleep 3; echo ~{i}", chained=True))
    for trial in trials:
        trial.await_end(800)
        assert trial.said() == numbers(4, "!")


def test_jobs_of_another_account_do_not_count_against_the_quota(hpcwdl, strict, trial):
    strict.run("sacctmgr", "-i", "add", "account", "other")
    strict.run("sacctmgr", "-i", "add", "user", USER, "account=other")
    held = ("sbatch", "-H", "-A", "other", "-a", "0-4", "--wrap", "true")
    until(lambda: strict.run(*held, check=False), "the other account")
    hpcwdl(*trial.write(3))
    trial.await_end()
    assert trial.said() == numbers(3)


def test_a_partitions_own_qos_leaves_room_for_helper_jobs(hpcwdl, make_cluster, trial):
    cluster = make_cluster(accounting=True)
    cluster.run("sacctmgr", "-i", "add", "qos", "few", "MaxSubmitJobsPerUser=5")
    until(lambda: "few" in cluster.run("scontrol", "show", "assoc_mgr", "flags=qos"), "the QOS")
    cluster.run("scontrol", "update", "PartitionName=short", "QOS=few")
    hpcwdl.on(cluster)
    hpcwdl(*trial.write(20, chained=True))
    trial.await_end()
    assert trial.said() == numbers(20, "!")
    assert "--array=0-2" in trial.scripts()[0]
