import pytest
from support.trial import Trial


@pytest.fixture
def trial(hpcwdl, tmp_path):
    return Trial(hpcwdl, tmp_path)
