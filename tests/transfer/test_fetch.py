import gzip
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hpcwdl.transfer import remote
from hpcwdl.transfer.fetch import copy_of, fetch, read_url, size_of
from hpcwdl.transfer.urls import TransferError, is_url, redact


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0, 0, 0))


@pytest.fixture
def get(tmp_path):
    return lambda url, **options: Path(fetch(url, str(tmp_path / "downloads"), **options))


def tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_urls_are_told_from_paths():
    assert all(map(is_url, ["https://a/b", "S3://b/k", "file:///x"]))
    assert not any(map(is_url, ["/a/b://c", "a:b", "reads.fq", "a b://c"]))
    assert redact("https://me:p@ss@host/a?sig=1#x") == "https://host/a"
    assert redact("s3://KEY:abc/def@bucket/k") == "s3://bucket/k"
    assert redact("https://host:8443/a@b?next=x://y@secret") == "https://host:8443/a@b"
    assert redact("https://host?mail=a@secret") == "https://host"
    assert redact("s3://bucket/a?b@c#d") == "s3://bucket/a?b@c#d"


def test_a_file_is_fetched_once_however_many_ask(web, get):
    url = web.put("reads.fq", "x" * 2_000_000)
    with ThreadPoolExecutor(8) as pool:
        (path,) = set(pool.map(get, [url] * 8))
    assert path.stat().st_size == 2_000_000
    assert list(path.parent.iterdir()) == [path]
    assert web.requests == ["/reads.fq"]


def test_siblings_stay_together_and_namesakes_apart(web, get):
    fasta = get(web.put("a/ref.fa", "a") + "?X-Amz-Signature=secret1&X-Amz-Date=1")
    index = get(web.put("a/ref.fa.fai", "i") + "?X-Amz-Signature=secret2&X-Amz-Date=2")
    other = get(web.put("b/ref.fa", "b"))
    assert (fasta.name, index, other.read_text()) == ("ref.fa", fasta.with_name("ref.fa.fai"), "b")
    assert "secret" not in str(fasta)
    assert get(f"{web.url}/a/ref.fa?id=1") != get(f"{web.url}/a/ref.fa?id=2")


@pytest.mark.parametrize(
    ("query", "is_one_file"),
    [
        ("signature={}", False),
        ("gene_sig={}&policy=a", False),
        ("sp={}&sig=1", False),
        ("sku={}&sv=2024&sig=1", False),
        ("versionId={}&X-Amz-Signature=1", False),
        ("X-Goog-Date={0}&X-Goog-Signature={0}", True),
        ("AWSAccessKeyId={0}&Expires={0}&Signature={0}&x-amz-security-token={0}", True),
        ("Policy={0}&Key-Pair-Id={0}&Signature={0}", True),
        ("sv={0}&se={0}&sp={0}&skoid={0}&sig={0}", True),
    ],
)
def test_only_a_known_way_of_signing_makes_two_urls_one_file(query, is_one_file):
    one, other = (copy_of(f"http://127.0.0.1/q?{query.format(n)}", "/d", None) for n in (1, 2))
    assert (one == other) == is_one_file


def test_a_signature_that_ends_in_a_slash_does_not_make_a_folder(web, get):
    assert get(web.put("f", "x") + "?Expires=1&Signature=ab/").read_text() == "x"


@pytest.mark.parametrize("packed", [False, True])
def test_a_folder_has_all_that_its_index_page_names(web, get, packed):
    names = ["http_log.txt", "a&b", "it's", "c:d", "plain", "whole", "far"]
    page = f"""<a href="http_log.txt"> <a href="a&amp;b"> <a href="it's"> <a href="./c:d"> <A HREF=plain>
        <a href="/set/whole"> <a href="{web.url}/set/far"> <a href="plain">
        <a href="../"> <a href="."> <a href="?C=N"> <a href="#top"> <a href="/other/x"> <a href="http://[">
        <a> <a href="mailto:me"> <a href="http://localhost/set/elsewhere">""".encode()
    for name in names:
        web.put(f"set/{name}", name)
    web.put("set/index.html", gzip.compress(page) if packed else page)
    web.headers |= {"Content-Encoding": "gzip"} if packed else {}
    assert tree(get(f"{web.url}/set/")) == {name: name for name in names}


def test_a_file_behind_a_slash_is_no_empty_folder(web, get):
    web.redirects["/download/"] = web.put("data.bin", b"\xff\0")
    with pytest.raises(TransferError, match="no index page"):
        get(f"{web.url}/download/")


def test_names_and_signatures_are_passed_exactly(web, get):
    url = web.put("my réads.fq", "x")
    assert get(url + "?Signature=a%2Fb%3D").name == "my réads.fq"
    assert web.requests == ["/my%20r%C3%A9ads.fq?Signature=a%2Fb%3D"]
    assert get(f"{web.url}/my%20r%C3%A9ads.fq") == get(url)


def test_a_compressed_file_is_not_unpacked_on_the_way(web, get):
    web.headers["Content-Encoding"] = "gzip"
    packed = gzip.compress(b"ACGT")
    assert get(web.put("reads.gz", packed)).read_bytes() == packed


def test_passing_faults_are_retried(web, get):
    web.faults = [503, "truncate"]
    assert get(web.put("f", "whole")).read_text() == "whole"


def test_a_truncated_download_is_never_taken_for_the_file(web, get, tmp_path):
    web.faults = ["truncate"] * 4
    with pytest.raises(TransferError, match="cannot fetch"):
        get(web.put("f", "whole"))
    assert not list((tmp_path / "downloads").glob("[!.]*/*"))
    assert get(f"{web.url}/f").read_text() == "whole"


@pytest.mark.parametrize(("fault", "words"), [(404, "not found"), (403, "403")])
@pytest.mark.parametrize("verb", ["fetch", "read"])
def test_refusals_are_final_and_show_no_secrets(web, get, fault, words, verb):
    web.faults = [fault]
    url = web.put("f", "x").replace("://", "://me:secret@") + "?token=secret"
    with pytest.raises(TransferError, match=words) as raised:
        (get if verb == "fetch" else read_url)(url)
    assert "secret" not in str(raised.value)
    assert len(web.requests) == 1


def test_a_web_folder_is_read_from_its_index(web, get):
    web.put("set/a b.txt", "1")
    web.put("set/sub/c.txt", "22")
    web.put("beside.txt", "no")
    folder = get(f"{web.url}/set/")
    assert (folder.name, tree(folder)) == ("set", {"a b.txt": "1", "sub/c.txt": "22"})
    assert size_of(f"{web.url}/set/") == size_of(str(folder)) == 3


def test_an_index_page_cannot_lead_out_of_its_folder(web, get, tmp_path):
    web.put("set/index.html", '<a href="../up">u</a> <a href="?C=N">s</a> <a href="..%2F..%2Fout">x</a>')
    with pytest.raises(TransferError, match="would not stay inside"):
        get(f"{web.url}/set/")
    assert tree(tmp_path) == {}


def test_local_files_stay_in_place(get, tmp_path):
    (path := tmp_path / "a b%.txt").write_text("abc")
    assert get(path.as_uri()) == get(str(path)) == path
    assert (read_url(path.as_uri()), size_of(str(path))) == (b"abc", 3)
    with pytest.raises(TransferError, match="No such file"):
        get(f"file://{tmp_path}/missing")


@pytest.mark.parametrize(
    ("url", "words"),
    [("az://b/k", "not supported"), ("http://127.0.0.1:x/f", "not a valid URL"), ("s3://a:b@c/k", "profile")],
)
def test_unusable_urls(get, url, words):
    with pytest.raises(TransferError, match=words):
        get(url)


def test_s3_files_and_folders(s3, get):
    odd = s3.put("d/a%20#?[1]*.txt", b"1")
    s3.put("d/sub/b.txt", b"22")
    s3.put("d/marker/", b"")
    s3.put("d2/other.txt", b"no")
    assert (get(odd).name, read_url(odd), size_of(odd)) == ("a%20#?[1]*.txt", b"1", 1)
    assert tree(get(f"{s3.url}/d")) == {"a%20#?[1]*.txt": "1", "sub/b.txt": "22"}
    assert size_of(f"{s3.url}/d/") == 3
    assert len(tree(get(s3.url))) == 3
    for missing in ("none", "none/"):
        with pytest.raises(TransferError, match="not found"):
            get(f"{s3.url}/{missing}")


def test_an_s3_key_cannot_escape(s3, get, tmp_path):
    s3.put("d/../../../escaped", b"x")
    with pytest.raises(TransferError, match="would not stay inside"):
        get(f"{s3.url}/d/")
    assert tree(tmp_path) == {}


def test_s3_profiles(s3, get):
    url = s3.put("f", b"x")
    assert get(url, profile="lab").read_text() == "x"
    with pytest.raises(TransferError, match="nobody"):
        get(url, profile="nobody")


def test_a_public_bucket_needs_no_keys(s3, get, monkeypatch):
    s3.client.put_object(Bucket=s3.bucket, Key="f", Body=b"x", ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert get(f"{s3.url}/f").read_text() == "x"


def test_s3_without_the_extra(s3, get, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(TransferError, match=r"scripts/install '\.\[s3\]'"):
        get(f"{s3.url}/f")
