"""Downloads that are cut short, compressed, redirected or pulled ahead still give the right bytes."""

import gzip
import os
import random
import socket
from pathlib import Path

import aiohttp
import pytest

from hpcwdl.fetcher.pool import TransferPool
from hpcwdl.transfer import fetch, remote
from hpcwdl.transfer.deliver import deliver
from hpcwdl.transfer.downloads import all_downloads, version_of_copy
from hpcwdl.transfer.lists import files_at
from hpcwdl.transfer.opening import open_remote
from hpcwdl.transfer.resume import Meter
from hpcwdl.transfer.s3 import S3Object
from hpcwdl.transfer.urls import Outage, TransferError
from hpcwdl.transfer.web import WebFile

CONTENT = random.Random(1).randbytes(80_000)
ERRORS = {
    "no route": ConnectionError("no route"),
    "refusing proxy": aiohttp.ClientHttpProxyError(None, (), status=403, message="Forbidden"),
}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0, 0, 0))


@pytest.fixture
def get(tmp_path):
    def download(url, run="run"):
        return Path(fetch.download(open_remote(url, None), f"{tmp_path}/{run}", Meter(), f"{tmp_path}/cache"))

    return download


def leave_half(web, get):
    web.ranges, web.faults = True, [("cut", 40_000), 403]
    with pytest.raises(TransferError, match="403"):
        get(url := web.put("f", CONTENT))
    return url


def test_a_later_try_goes_on_where_the_last_stopped(web, get, tmp_path):
    assert get(leave_half(web, get)).read_bytes() == CONTENT
    assert web.starts == [0, 35_000]
    assert not list(tmp_path.glob("run/.partial/*"))


@pytest.mark.parametrize("change", ["longer", "shorter", "same size and time", "other ETag", "no ranges"])
def test_two_versions_are_never_joined(web, get, change):
    url, before = leave_half(web, get), (web.folder / "f").stat()
    new = {
        "longer": b"new" + CONTENT[3:] + b"more",
        "shorter": b"new",
        "same size and time": CONTENT[::-1],
    }.get(change, b"new" + CONTENT[3:])
    web.put("f", new)
    os.utime(web.folder / "f", ns=(before.st_atime_ns, before.st_mtime_ns))
    web.headers |= {"ETag": '"2"'} if change == "other ETag" else {}
    web.ranges = change != "no ranges"
    assert get(url).read_bytes() == new


@pytest.mark.parametrize("seed", range(5))
def test_any_number_of_breaks_is_survived_while_each_try_gets_further(web, get, seed):
    chance = random.Random(seed)
    web.ranges = True
    for _ in range(12):
        web.faults += [*[503] * chance.randrange(3), ("cut", chance.randrange(11_000, 16_000))]
    assert get(web.put("f", CONTENT)).read_bytes() == CONTENT
    assert len(web.starts) > 5 and web.starts == sorted(web.starts)


def test_a_folder_keeps_the_files_that_have_come(web, get):
    web.ranges = True
    web.put("set/a", CONTENT)
    web.put("set/index.html", '<a href="a">a</a> <a href="b">b</a>')
    with pytest.raises(TransferError, match="set/b: not found"):
        get(f"{web.url}/set/")
    web.put("set/b", "b")
    assert [path.read_bytes() for path in sorted(get(f"{web.url}/set/").iterdir())] == [CONTENT, b"b"]
    assert max(web.starts) == 70_000


def test_a_redirect_keeps_its_signature(web, get):
    signed = "/cdn?disposition=inline%3B+filename%2A%3DUTF-8%27%27a.txt%3B&Signature=x%2Fy"
    web.redirects["/a.txt"] = web.put("cdn", "hello").removesuffix("/cdn") + signed
    assert get(f"{web.url}/a.txt").read_text() == "hello"
    assert web.requests == ["/a.txt", signed]


@pytest.mark.parametrize(
    ("name", "sent_packed", "kept_packed"),
    [("a.txt", 1, 0), ("a.bam", 1, 1), ("a.fq.gz", 2, 1), ("a.txt", 0, 0)],
)
def test_compression_in_transit_is_undone_and_no_other(web, get, name, sent_packed, kept_packed):
    forms = [b"ACGT", once := gzip.compress(b"ACGT"), gzip.compress(once)]
    web.headers["Content-Encoding"] = "gzip"
    url = web.put(name, forms[sent_packed])
    assert get(url).read_bytes() == fetch.read_url(url) == forms[kept_packed]


def test_gzip_is_undone_beside_the_label_that_s3_adds(web, get):
    web.headers["Content-Encoding"] = "gzip,aws-chunked"
    assert get(web.put("a.txt", gzip.compress(b"ACGT"))).read_bytes() == b"ACGT"


@pytest.mark.parametrize(("encoding", "words"), [("br", "only as br"), ("gzip", "damaged")])
def test_an_encoding_that_cannot_be_undone_is_an_error(web, get, encoding, words):
    web.headers["Content-Encoding"] = encoding
    with pytest.raises(TransferError, match=words):
        get(web.put("a.txt", gzip.compress(CONTENT)[:-100]))


@pytest.mark.parametrize("headers", [{"ETag": '"1"'}, {"ETag": '"1"', "Content-Encoding": "gzip"}])
def test_a_download_has_the_version_that_the_server_tells(web, get, tmp_path, headers):
    web.headers |= headers
    path = get(url := web.put("f", gzip.compress(b"x")))
    assert version_of_copy(str(path), f"{tmp_path}/run") == fetch.remote_version(url) is not None


def test_a_pulled_copy_serves_unless_it_is_known_to_be_wrong(web, get, tmp_path, monkeypatch):
    web.headers["ETag"] = '"1"'
    url = web.put("f", "one")
    for _ in range(2):
        pulled = Path(fetch.pull(open_remote(url, None), f"{tmp_path}/cache", Meter()))
    assert (get(url, "a").read_text(), web.requests) == ("one", ["/f"])
    web.put("f", "two")
    web.headers["ETag"] = '"2"'
    assert get(url, "b").read_text() == "two"

    def unreachable(*_, **__):
        raise Outage("no network", "no network", answered=False)

    monkeypatch.setattr(WebFile, "file_info", unreachable)
    assert get(url, "c").read_text() == "one"
    pulled.write_text("spoilt through a hard link")
    assert get(url, "d").read_text() == "two"


def test_a_busy_server_never_makes_an_old_pulled_copy_serve(web, get, tmp_path):
    web.headers["ETag"] = '"1"'
    fetch.pull(open_remote(url := web.put("f", "one"), None), f"{tmp_path}/cache", Meter())
    web.put("f", "two")
    web.headers["ETag"], web.head_faults, web.faults = '"2"', [429] * 5, [429] * 5
    with pytest.raises(Outage, match="429"):
        get(url)
    assert get(url).read_text() == "two"


@pytest.mark.parametrize("way", ["no route", "refusing proxy"])
def test_pulled_copies_serve_out_of_reach_after_other_urls_have_failed(web, tmp_path, monkeypatch, way):
    fetch.pull(open_remote(url := web.put("f", "one"), None), f"{tmp_path}/cache", Meter())
    asked = []

    def unreachable(self):
        asked.append(self.url)
        raise ERRORS[way]

    monkeypatch.setattr(WebFile, "_filesystem", unreachable)
    *failures, last = failures_of([*(f"{url}{n}" for n in range(3)), url], tmp_path).values()
    assert all(failures) and not last and url not in asked


def test_asking_about_many_outputs_on_a_dead_server_costs_a_few_timeouts(monkeypatch):
    asked = set()

    def time_out(self):
        asked.add(self.url)
        raise ConnectionError("timed out")

    monkeypatch.setattr(S3Object, "_filesystem", time_out)
    assert not any(fetch.remote_version(f"s3://dead/{n}") for n in range(50))
    assert len(asked) == 3


def test_a_question_to_a_silent_bucket_ends(s3, monkeypatch):
    monkeypatch.setattr(remote, "INFO_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(Outage, match="no answer in time"):
            open_remote("s3://bucket/f", None).members()


def test_an_s3_object_is_resumed_by_its_etag(s3, web, get, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    web.ranges, web.faults, web.headers["ETag"] = True, [("cut", 6_000_000)], '"1"'
    web.put("bucket/f", CONTENT * 100)
    assert get("s3://bucket/f").read_bytes() == CONTENT * 100
    assert len(web.starts) == 2 and web.starts[1] > 3_000_000


def test_s3_is_paid_for_only_by_consent_and_sends_no_checksums(s3, web, get, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    monkeypatch.setenv("HPCWDL_REQUESTER_PAYS", "other, dear")
    for bucket, payer in (("dear", "requester"), ("free", None)):
        web.put(f"{bucket}/f", "x")
        web.sent.clear()
        deliver(str(get(f"s3://{bucket}/f")), f"s3://{bucket}/copy")
        assert (web.folder / bucket / "copy").read_text() == "x"
        assert {headers.get("x-amz-request-payer") for _, headers in web.sent} == {payer}
        assert not [
            name for _, headers in web.sent for name in headers if "checksum" in name or "trailer" in name
        ]
    web.faults = [403]
    with pytest.raises(TransferError, match="HPCWDL_REQUESTER_PAYS=free"):
        get("s3://free/copy")


def failures_of(urls, folder):
    failures = {}
    pool = TransferPool(
        files_at((url, None) for url in urls),
        1,
        lambda _, source, meter: fetch.download(source, str(folder), meter, f"{folder}/cache"),
        None,
        lambda transfer, outcome: failures.update({transfer.names[0]: outcome.failure}),
    )
    assert pool.has_ended(120)
    return failures


def test_a_busy_server_is_soon_asked_only_once_for_each_url(web, tmp_path):
    web.faults = [503] * (3 * 4 + 7)
    *failures, last = failures_of([web.put(str(n), "x") for n in range(11)], tmp_path).values()
    assert all("503" in failure for failure in failures) and not last
    assert len(web.requests) == 3 * 4 + 8


def test_a_silent_server_costs_a_few_timeouts_and_spares_other_servers(web, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", 0)
    asked = []

    def time_out(self, start, served=WebFile.open):
        if self.url.startswith(web.url):
            return served(self, start)
        asked.append(self.url)
        raise ConnectionError("timed out")

    monkeypatch.setattr(WebFile, "open", time_out)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        urls = [f"http://127.0.0.1:{silent.getsockname()[1]}/{n}" for n in range(50)]
        failures = failures_of([*urls, good := web.put("f", "x")], tmp_path)
    assert all(f"{url}: timed out" in failures[url] for url in urls)
    assert (len(asked), failures[good]) == (3, "")


@pytest.mark.parametrize("moment", ["before the new file is in place", "after"])
def test_an_interrupted_renewal_never_leaves_new_content_with_the_old_version(
    web, get, tmp_path, monkeypatch, moment
):
    def renew():
        [known] = all_downloads(run := f"{tmp_path}/run")
        fetch.renew(open_remote(url, None), run, known, Meter(), missing_too=False)
        return version_of_copy(str(path), run)

    def interrupted(source, target, replace=os.replace):
        if target != str(path) or moment == "after":
            replace(source, target)
        if target == str(path):
            raise KeyboardInterrupt

    web.headers["ETag"] = '"1"'
    path = get(url := web.put("f", "one"))
    web.put("f", "two")
    web.headers["ETag"] = '"2"'
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupted)
        renew()
    assert (renew(), path.read_text()) == ('3 "2"', "two")
