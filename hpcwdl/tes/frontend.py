"""TES tasks and batches, as the rest of hpcwdl sees them."""

import os
from pathlib import Path

import msgspec

from hpcwdl.errors import BadInput
from hpcwdl.frontend import Notify, Plan, Prepared, Submission
from hpcwdl.model import Json
from hpcwdl.site.settings import Site
from hpcwdl.store.files import write_atomically, writing_atomically
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.seen import SeenFiles
from hpcwdl.tes.checks import variables_used
from hpcwdl.tes.intake import Intake
from hpcwdl.tes.plan import BatchPlan, image_choices
from hpcwdl.tes.reading import GivenBatch, read_given_batch
from hpcwdl.tes.template import INDEX, batch_file, labels_file, rows_file
from hpcwdl.tes.url_inputs import BatchUrls, constant_urls
from hpcwdl.transfer.lists import Transfer, files_at, images_named


def recognises(document: Json) -> bool:
    return isinstance(document, dict) and ("template" in document or "executors" in document)


def check(file: Path, site: Site, notify: Notify) -> str:
    source = read_given_batch(Submission([file]), site.buckets, notify)
    batch = source.batch
    if batch.form == "task" and _variables(source):
        batch.form, source.awaits_rows = "repeat", True
    if source.awaits_rows and not any(entry.get("command") for entry in batch.template.get("executors", ())):
        return f"TES template {batch.name}, for partials to complete"
    Intake(source, inputs_exist=False).run(_discard, notify)
    if source.awaits_rows:
        return f"TES template {batch.name}, with variables: {', '.join(_variables(source)) or 'none'}"
    if batch.form == "task":
        return f"TES task {batch.name}"
    return f"TES batch {batch.name}: {batch.count:,} index{'es' * (batch.count != 1)} by {batch.form}"


def template(file: Path, task: str | None, optional: bool = False) -> Json:
    source = read_given_batch(Submission([file], task=task), {}, _discard)
    return {name: "String" for name in _variables(source) if name != INDEX}


def transfers(submission: Submission, site: Site) -> list[Transfer]:
    source = read_given_batch(submission, site.buckets, _discard)
    if source.awaits_rows or source.batch.form == "task":
        named = [executor.get("image") for executor in source.batch.template.get("executors", ())]
        images = image_choices(dict.fromkeys(name for name in named if name and "{%" not in name))
        return images_named(images) + files_at(constant_urls(source.batch))
    intake, rows = Intake(source, inputs_exist=False), list[bytes]()
    intake.run(lambda row: rows.append(msgspec.json.encode(row)), _discard)
    return images_named(image_choices(intake.images)) + files_at(BatchUrls(source.batch).of_all(rows))


def prepare(submission: Submission, run: RunFolder, site: Site, notify: Notify) -> Prepared:
    source = read_given_batch(submission, site.buckets, notify)
    batch = source.batch
    if source.awaits_rows:
        raise BadInput(
            f"{source.file}: the template has no indexes; add repeat, vars or partials to the file, "
            "or give --repeat, --rows or --partials"
        )
    if batch.form == "task" and (names := _variables(source)):
        notify(
            f"{source.file}: {{% {names[0]} %}} stays as written, since this is one task; "
            "--rows, --repeat or NAME=VALUE makes it a template"
        )
    intake = Intake(source, inputs_exist=True)
    encode = msgspec.json.Encoder().encode
    os.makedirs(run.documents, exist_ok=True)
    with writing_atomically(rows_file(run)) as stream:
        intake.run(lambda row: stream.write(encode(row) + b"\n"), notify)
    with open(rows_file(run), "rb") as rows:
        urls = BatchUrls(batch).of_all(rows)
    if labels := source.labels.labels():
        batch.labelled = True
        write_atomically(labels_file(run), encode(labels))
    write_atomically(batch_file(run), encode(batch))
    return Prepared(
        batch.name,
        bool(intake.images),
        chained=False,
        totals={batch.name: batch.count},
        calls=[(batch.name, batch.name)],
        transfers=images_named(image_choices(intake.images, batch.folders[0])) + files_at(urls),
    )


def open_plan(run: RunFolder, site: Site, saved: bytes | None, seen: SeenFiles | None = None) -> Plan:
    return BatchPlan(run, saved)


def _variables(source: GivenBatch) -> list[str]:
    return list(dict(variables_used(source.batch.template)))


def _discard(_: object) -> None:
    pass
