import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.model import Shard
from hpcwdl.store import journal, ledger
from hpcwdl.store.folder import RunFolder, plain_name, shard_name
from hpcwdl.store.queue import AttemptSpec, Claimer, Queue, encode_batch


def new_run(path):
    run = RunFolder(str(path))
    for folder in (run.ledger, run.job(0).path, Queue(run, 0).path, f"{run.calls}/t"):
        os.makedirs(folder)
    return run


@given(st.text(), st.text())
def test_different_names_get_different_plain_folders(one, other):
    name = plain_name(one)
    assert name not in ("", ".", "..")
    assert "/" not in name
    assert len(name.encode()) < 200
    assert (name == plain_name(other)) == (one == other)


@given(st.lists(st.tuples(st.tuples(*[st.integers(0, 3000)] * 2), st.integers(0, 3)), unique=True))
def test_every_attempt_has_its_own_folder(attempts):
    assert len({shard_name("w.t", index, serial) for index, serial in attempts}) == len(attempts)


@given(st.lists(st.text(), min_size=1, max_size=6), st.lists(st.integers(0, 600), max_size=5))
def test_a_journal_read_while_it_grows_gives_each_record_once(tmp_path_factory, texts, cuts):
    run = new_run(tmp_path_factory.mktemp("run"))
    records = [journal.Finished(1, position, outputs={"x": text}) for position, text in enumerate(texts)]
    writer = journal.Journal(run, 0, "0.1.0")
    for record in records:
        writer.write(record)
    with open(run.job(0).journal("0.1.0"), "rb") as stream:
        content = stream.read()
    read, offset = [], 0
    for cut in [*sorted(cuts), len(content)]:
        with open(run.job(0).journal("copy"), "wb") as stream:
            stream.write(content[:cut])
        more, offset = journal.read_records(run.job(0), "copy", offset)
        read += more
    assert read == records


def test_of_two_commits_with_one_number_only_the_first_takes_effect(tmp_path):
    run = new_run(tmp_path)
    first, second = (
        ledger.Entry(0, [ledger.Faulted(text)], [(ledger.write_draft(run, [text.encode()]), "error.json")])
        for text in ("first", "second")
    )
    ledger.commit(run, 0, first)
    with pytest.raises(ledger.Superseded):
        ledger.commit(run, 0, second)
    assert list(ledger.read_entries(run)) == [first]
    assert (tmp_path / "error.json").read_text() == "first"
    assert sorted(os.listdir(run.state)) == ["ledger", "queues"]


def test_rival_elements_claim_every_spec_exactly_once(tmp_path):
    run = new_run(tmp_path)
    for batch in (range(150), range(150, 151), range(151, 400)):
        specs = [AttemptSpec(Shard(f"t[{i}]", "t", "t", "wdl", "t"), "", f"t/{i}") for i in batch]
        with open(Queue(run, 0).batch_path(batch), "wb") as stream:
            stream.write(encode_batch(specs))

    def element(index):
        claimer = Claimer(run, 0, 0)
        return [claim for claim in (claimer.claim(index), *iter(claimer.claim_next, None)) if claim]

    with ThreadPoolExecutor(8) as pool:
        claims = [claim for own in pool.map(element, range(8)) for claim in own]
    assert sorted((position, spec.folder) for position, spec in claims) == [(i, f"t/{i}") for i in range(400)]
