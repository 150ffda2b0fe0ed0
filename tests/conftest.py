import signal
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from support.cluster import SlurmCluster
from support.command import Command, path_without_slurm
from support.needs import put_tools_on_path

pytest_plugins = ["support.images", "support.servers", "support.google_storage"]

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that wait minutes on Slurm")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and the commands that we interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    put_tools_on_path()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def slurm():
    """One cluster for all the tests of a worker, without accounting."""
    with SlurmCluster() as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _clear_shared_cluster(request):
    cluster = request.getfixturevalue("slurm") if "slurm" in request.fixturenames else None
    yield
    if cluster:
        cluster.clear()


@pytest.fixture
def make_cluster():
    """Starts clusters of this test's own: make_cluster(conf="MaxArraySize=5", accounting=True)."""
    with ExitStack() as clusters:
        yield lambda conf="", accounting=False: clusters.enter_context(SlurmCluster(conf, accounting))


@pytest.fixture(scope="session")
def _path_without_slurm(tmp_path_factory):
    return path_without_slurm(tmp_path_factory.mktemp("path"))


@pytest.fixture
def hpcwdl(request, tmp_path, tmp_path_factory, _path_without_slurm):
    """The installed command. It finds Slurm only if the test uses `slurm`, or after `hpcwdl.on(cluster)`."""
    command = Command(tmp_path, tmp_path_factory.mktemp("home"), _path_without_slurm)
    if "slurm" in request.fixturenames:
        command.on(request.getfixturevalue("slurm"))
    yield command
    command.close()
