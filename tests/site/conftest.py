import os

import pytest

from hpcwdl.site import loading


@pytest.fixture(autouse=True)
def _no_own_settings(monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "SYSTEM_FILE", tmp_path / "etc.toml")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in [name for name in os.environ if name.startswith(("SBATCH_", "HPCWDL_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def write(tmp_path):
    def write(text, name="site.toml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write


@pytest.fixture
def load(write):
    return lambda text="", **options: loading.load_site(write(text), loading.Overrides(**options))
