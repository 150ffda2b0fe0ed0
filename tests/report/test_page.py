import html
import json
import re
import subprocess

import pytest
from support.needs import require
from support.recorded_run import EXIT_1, RecordedRun

from hpcwdl.errors import BadInput
from hpcwdl.report.formats import report_text

# The report allows no script but its own, so it is measured from a page around it.
FRAME = """<pre id="facts"></pre><script>
function look(frame) {
  const page = frame.contentDocument, all = query => [...page.querySelectorAll(query)];
  const share = (part, whole) => part.getBoundingClientRect().width / whole.getBoundingClientRect().width;
  const keys = () => all("#shards tbody:not([hidden]) tr:first-child th").map(cell => cell.textContent);
  const ran = all("#shards thead th").find(cell => cell.textContent == "Ran");
  ran.click();
  const quickest = keys()[0];
  ran.click();
  const slowest = keys()[0];
  all("[data-find]").find(link => link.textContent == "S04").click();
  const found = keys();
  all("#shards tbody:not([hidden]) th")[0].click();
  document.getElementById("facts").textContent += JSON.stringify({
    text: page.body.innerText,
    table: {quickest, slowest, found, opened: all("td[colspan]").filter(td => td.offsetHeight).length},
    samples: all(".sample").map(row => row.firstElementChild.innerText),
    scripts: all("script").length,
    tags: [...new Set(all("*").map(element => element.localName))],
    fetched: frame.contentWindow.performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    failedBars: all("#timeline rect.failed").map(bar => [bar.textContent, share(bar, bar.ownerSVGElement)]),
    colours: all("#timeline rect").map(bar => getComputedStyle(bar).fill),
    outlines: all("path.succeeded").map(path => path.getBoundingClientRect().height),
    gauges: all("#resources tbody tr:first-child .most").map(bar => share(bar, bar.parentElement)),
  }) + "\\n";
}
</script>
<iframe src="report.html" width="1200" onload="look(this)"></iframe>
<iframe src="report.html" width="380" onload="look(this)"></iframe>"""
ATTACK = "</pre><script>document.write('x')</script><img src=x.png>{{ 6 * 7 }}"


def text_of(run):
    return report_text(run.folder, run.look().state)


def look_in_chromium(folder):
    (folder / "frame.html").write_text(FRAME)
    command = [
        require("chromium", "the report is tested in a browser"),
        *("--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *(f"--user-data-dir={folder}/profile", "--dump-dom", (folder / "frame.html").as_uri()),
    ]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    facts = re.search(r'<pre id="facts">(.*?)</pre>', page, re.DOTALL)[1]
    return [json.loads(line) for line in html.unescape(facts).splitlines()]


def test_the_page_in_a_browser(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "hunter2hunter2")
    log = f"{ATTACK}\nhttps://me:hunter2@example.org/a?sig=hunter2 hunter2hunter2\n{'x' * 900}\n"
    recorded = RecordedRun(tmp_path / "run").add("wf.<b>align", range(3), seconds=900, cores=2, labels=True)
    recorded.add("wf.<b>align", [3], seconds=900, failure=EXIT_1, final=False, labels=True)
    recorded.add("wf.<b>align", [3], seconds=900, failure=EXIT_1, attempt=1, stderr=log, labels=True)
    recorded.add("wf.many", range(150), seconds=300).end("failed").report(tmp_path / "report.html")
    assert "hunter2" not in (tmp_path / "report.html").read_text()

    looks = look_in_chromium(tmp_path)
    assert len(looks) == 2
    for seen in looks:
        for words in (
            ATTACK,
            "1 of 4 shards of wf.<b>align failed",
            "1 GiB of 8 GiB",
            "Retries",
            "[tasks.many]",
        ):
            assert words in seen["text"]
        assert "and 50 running" in seen["text"]
        assert not {"img", "iframe"} & set(seen["tags"]) and seen["scripts"] == 1
        assert seen["samples"] == ["S01", "S02", "S03", "S04 failed"]
        assert seen["table"] == {
            "quickest": "wf.many[0]",
            "slowest": "wf.<b>align[0]",
            "found": ["wf.<b>align[3]"] * 2,
            "opened": 1,
        }
        assert (seen["fetched"], seen["overflow"]) == (0, 0)
        assert [(title, round(share, 2)) for title, share in seen["failedBars"]] == [
            ("wf.<b>align[3] (S04): CommandFailed after 15m", 0.25),
            ("wf.<b>align[3] (S04), attempt 1: CommandFailed after 15m", 0.25),
        ]
        assert len(set(seen["colours"])) == 3
        assert [height > 20 for height in seen["outlines"]] == [True]
        assert [round(share * 8) for share in seen["gauges"]] == [1, 4, 2]


def test_the_page_does_not_grow_with_the_run(tmp_path):
    def size(shards):
        recorded = RecordedRun(tmp_path / str(shards)).add("wf.a", range(shards), labels=True)
        recorded.add("wf.b", range(shards // 10), failure=EXIT_1, final=False)
        recorded.add("wf.b", range(shards // 10), failure=EXIT_1, attempt=1)
        return len(text_of(recorded.end("failed")))

    assert size(10_000) < 1.1 * size(2500) < 1_500_000


def test_a_run_with_no_shard_has_a_page(tmp_path):
    assert "No shard has been queued" in text_of(RecordedRun(tmp_path / "run").end("succeeded"))


@pytest.mark.parametrize(
    "name", ["run.json", "state/settings.json", "jobs/0/manifest.json", "state/../run.json"]
)
def test_a_report_never_replaces_the_runs_record(tmp_path, name):
    run = RecordedRun(tmp_path / "run").end("succeeded")
    with pytest.raises(BadInput, match="run's record"):
        run.report(tmp_path / "run" / name)
