import pytest
from support.wdl_driver import Bench


@pytest.fixture(scope="session")
def _grammar_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def wdl(tmp_path, monkeypatch, _grammar_cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(_grammar_cache))
    return Bench(tmp_path)
