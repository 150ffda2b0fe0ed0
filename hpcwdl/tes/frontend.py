"""The `FrontEnd` for TES tasks and batches."""

import os

import msgspec

from hpcwdl.errors import BadInput
from hpcwdl.frontend import Notify, Plan, Prepared, Submission
from hpcwdl.model import Json
from hpcwdl.site.settings import Site
from hpcwdl.store.files import write_atomically, writing_atomically
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.seen import SeenFiles
from hpcwdl.tes.checks import BatchChecker
from hpcwdl.tes.plan import BatchPlan, image_choices
from hpcwdl.tes.reading import GivenBatch, read_given_batch
from hpcwdl.tes.template import INDEX, batch_file, labels_file, rows_file, variables_used
from hpcwdl.tes.url_inputs import BatchUrls, constant_urls
from hpcwdl.transfer.lists import Transfer, files_at, images_named


def recognises(document: Json) -> bool:
    return isinstance(document, dict) and ("template" in document or "executors" in document)


def check(submission: Submission, site: Site, notify: Notify) -> str:
    given = read_given_batch(submission, site.buckets, notify)
    batch = given.batch
    if batch.form == "task" and _variables(given):
        batch.form, given.needs_rows = "repeat", True
    if given.needs_rows and not any(entry.get("command") for entry in batch.template.get("executors", ())):
        return f"TES template {batch.name}, for partials to complete"
    BatchChecker(given, inputs_exist=False).run(_discard, notify)
    if given.needs_rows:
        return f"TES template {batch.name}, with variables: {', '.join(_variables(given)) or 'none'}"
    if batch.form == "task":
        return f"TES task {batch.name}"
    return f"TES batch {batch.name}: {batch.count:,} index{'es' * (batch.count != 1)} by {batch.form}"


def template(submission: Submission, optional: bool = False) -> Json:
    given = read_given_batch(submission, {}, _discard)
    return {name: "String" for name in _variables(given) if name != INDEX}


def transfers(submission: Submission, site: Site) -> list[Transfer]:
    given = read_given_batch(submission, site.buckets, _discard)
    if given.needs_rows or given.batch.form == "task":
        named = [executor.get("image") for executor in given.batch.template.get("executors", ())]
        images = image_choices(dict.fromkeys(name for name in named if name and "{%" not in name))
        return images_named(images) + files_at(constant_urls(given.batch))
    checker, rows = BatchChecker(given, inputs_exist=False), list[bytes]()
    checker.run(lambda row: rows.append(msgspec.json.encode(row)), _discard)
    return images_named(image_choices(checker.images)) + files_at(BatchUrls(given.batch).of_all(rows))


def prepare(submission: Submission, run: RunFolder, site: Site, notify: Notify) -> Prepared:
    given = read_given_batch(submission, site.buckets, notify)
    batch = given.batch
    if given.needs_rows:
        raise BadInput(
            f"{given.file}: the template has no indexes; add repeat, vars or partials to the file, "
            "or give --repeat, --rows or --partials"
        )
    if batch.form == "task" and (names := _variables(given)):
        notify(
            f"{given.file}: {{% {names[0]} %}} stays as written, since this is one task; "
            "--rows, --repeat or NAME=VALUE makes it a template"
        )
    checker = BatchChecker(given, inputs_exist=True)
    encode = msgspec.json.Encoder().encode
    os.makedirs(run.documents, exist_ok=True)
    with writing_atomically(rows_file(run)) as stream:
        checker.run(lambda row: stream.write(encode(row) + b"\n"), notify)
    with open(rows_file(run), "rb") as rows:
        urls = BatchUrls(batch).of_all(rows)
    if labels := given.labels.labels(notify):
        batch.labelled = True
        write_atomically(labels_file(run), encode(labels))
    write_atomically(batch_file(run), encode(batch))
    return Prepared(
        batch.name,
        bool(checker.images),
        chained=False,
        totals={batch.name: batch.count},
        calls=[(batch.name, batch.name)],
        transfers=images_named(image_choices(checker.images, batch.folders[0])) + files_at(urls),
    )


def open_plan(run: RunFolder, site: Site, saved: bytes | None, seen: SeenFiles | None = None) -> Plan:
    return BatchPlan(run, saved)


def _variables(given: GivenBatch) -> list[str]:
    return list(dict(variables_used(given.batch.template)))


def _discard(_: object) -> None:
    pass
