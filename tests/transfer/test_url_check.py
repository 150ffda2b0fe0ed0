"""Submission refuses a URL only when its server does."""

import socket

import pytest

from hpcwdl import timing
from hpcwdl.errors import BadInput
from hpcwdl.fetcher.url_check import require_urls
from hpcwdl.site.settings import Site


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(timing, "URLS_LOOKED_AT", 120)


def test_each_refused_url_is_named_without_its_secret_and_no_other_is_downloaded(web, s3):
    inputs = [("a", web.put("a", "1")), ("b", f"{web.url}/b?sig=s3cret"), ("c", s3.put("c/1", b""))]
    with pytest.raises(BadInput) as refusal:
        require_urls([*inputs, ("d", f"{s3.url}/c/"), ("e", f"{s3.url}/e")], Site())
    assert [line.strip().partition(":")[0] for line in str(refusal.value).splitlines()[-2:]] == [
        "input b",
        "input e",
    ]
    assert "s3cret" not in str(refusal.value) and str(refusal.value).count("input ") == 2
    assert web.requests == ["/b?sig=s3cret"]


@pytest.mark.parametrize(("head", "get"), [(403, []), (503, []), (501, []), (404, [503])])
def test_a_url_that_may_yet_be_had_passes(web, head, get):
    web.head_faults, web.faults = [head], list(get)
    require_urls([("a", web.put("a", "1"))], Site())
    assert not (web.head_faults or web.faults)


def test_a_silent_server_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(timing, "URLS_LOOKED_AT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert require_urls([("a", f"http://127.0.0.1:{silent.getsockname()[1]}/a")], Site()) is None
