"""The tasks of tests/idioms as one workflow, with its data and its image, for any engine to run.

A task's `meta` has the right value of each output under `expected`, a file as "NAME: TEXT". With
`only: "container"` it is left out on the host, and `cromwell` says why that engine is known to differ.
"""

import gzip
import io
import json
import shutil
import subprocess
import tarfile
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from support.images import make_root
from support.needs import require

from hpcwdl.wdl.language.parser import parse

FOLDER = Path(__file__).parents[1] / "idioms"
IMAGE = "tools"
# BusyBox's versions of these treat links and streams differently from those in real images.
PROGRAMS = (
    *("bash", "cat", "chmod", "cp", "find", "gunzip", "gzip", "ln", "mv", "rm", "sed", "sort", "stat", "tar"),
    *("split", "tee", "touch", "wc", "xargs", "samtools", "bwa", "bgzip", "tabix"),
)
# The files for a task's input, by the input's name.
INPUTS = {
    "names": "names.txt",
    "reads": "reads.fq",
    "zipped": "zipped.txt.gz",
    "archive": "archive.tgz",
    "script": "sign.sh",
    "spaced": "two words.txt",
    "fasta": "ref.fa",
    "indexed_fasta": "indexed/old.fa",
    "vcf": "calls.vcf",
    "bam": "bam/aln.bam",
    "bai": "bam/aln.bam.bai",
    "distant_bai": "elsewhere/aln.bai",
    "lanes": ["lanes/L1.txt", "lanes/L2.txt"],
    "namesakes": ["a/counts.txt", "b/counts.txt"],
}
_PADDING = 1 << 20
_GENOME = "GATTACAGGCTTAACCGTAGCTAGGATCCATGCAAGTCTGACCTTGAAGCGTATCGGCAT"


@dataclass(frozen=True)
class Case:
    """One call of an idiom, on the user's files or on an earlier call's outputs."""

    document: str
    task: str
    chained: bool

    @property
    def name(self):
        return self.task + "_chained" * self.chained

    @property
    def source(self):
        return next(task for task in _tasks(self.document) if task.name == self.task)

    @property
    def expected(self):
        """An output that the task's meta leaves out is undefined."""
        return {output.name: self.source.meta["expected"].get(output.name) for output in self.source.outputs}


@cache
def _tasks(document):
    return parse((FOLDER / f"{document}.wdl").read_text()).tasks


def cases(contained):
    return [
        Case(path.stem, task.name, chained)
        for path in sorted(FOLDER.glob("*.wdl"))
        for task in _tasks(path.stem)
        if contained or not (path.stem == "container" or task.meta.get("only") == "container")
        for chained in (False, True)[: 1 + (path.stem == "inputs")]
    ]


def build_image(path):
    """A folder image, which starts sooner than a SIF."""
    root = make_root(path, PROGRAMS)
    # The C library loads this only when a thread exits, so ldd does not list it.
    for library in Path("/lib").glob("*/libgcc_s.so.1"):
        (root / library.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library.relative_to("/"))
    (root / "root").mkdir(exist_ok=True)
    (root / "root/.bashrc").write_text("TOOL_ENVIRONMENT=bio\n")
    return path


def make_data(folder, large):
    """An engine may copy small files and link large ones, so `large` pads each with blanks."""
    pad = " " * _PADDING * large
    reads = {"r1": 1, "r2": 21}
    bases = {name: _GENOME[start - 1 : start + 39] for name, start in reads.items()}
    texts = {
        "names.txt": f"ann{pad}\nbob\n",
        "reads.fq": "".join(f"@{name}{pad}\n{read}\n+\n{'I' * 40}\n" for name, read in bases.items()),
        "sign.sh": f'#!/bin/sh\necho signed >> "$1"\n#{pad}\n',
        "two words.txt": f"spaced{pad}\n",
        "ref.fa": f">chr1\n{_GENOME}\n" + "\n" * len(pad),
        "indexed/old.fa": ">chr2\nACGTACGT\n" + "\n" * len(pad),
        "indexed/old.fa.fai": "chr2\t4\t6\t4\t5\n",
        "calls.vcf": f"##fileformat=VCFv4.2\n##note=a{pad}\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"
        + "".join(f"chr1\t{position}\t.\tA\tC\t.\t.\t.\n" for position in (5, 20)),
        "lanes/L1.txt": f"one{pad}\n",
        "lanes/L2.txt": f"two{pad}\n",
        "a/counts.txt": f"a{pad}\n",
        "b/counts.txt": f"b{pad}\n",
    }
    for name in ("indexed", "lanes", "a", "b", "bam", "elsewhere"):
        (folder / name).mkdir(parents=True)
    for name, text in texts.items():
        (folder / name).write_text(text)
    (folder / "zipped.txt.gz").write_bytes(gzip.compress(f"unpacked{pad}\n".encode(), compresslevel=0))
    with tarfile.open(folder / "archive.tgz", "w:gz", compresslevel=0) as archive:
        member = tarfile.TarInfo("index/part.txt")
        member.size = len(content := f"part{pad}\n".encode())
        archive.addfile(member, io.BytesIO(content))
    sam = f"@SQ\tSN:chr1\tLN:60\n@CO\ta{pad}\n" + "".join(
        f"{name}\t0\tchr1\t{start}\t60\t40M\t*\t0\t0\t{bases[name]}\t*\n" for name, start in reads.items()
    )
    samtools, bam = require("samtools", "the idioms use it"), folder / "bam/aln.bam"
    subprocess.run([samtools, "sort", "-l", "0", "-o", bam], input=sam.encode(), check=True)
    subprocess.run([samtools, "index", bam], check=True)
    shutil.copy(f"{bam}.bai", folder / "elsewhere/aln.bai")


def snapshot(folder, exactly=True):
    """Every name under a folder with its checksum, and if `exactly` with its mode and time."""
    return {
        str(path.relative_to(folder)): (
            zlib.crc32(path.read_bytes()) if path.is_file() else None,
            (path.lstat().st_mode, path.lstat().st_mtime_ns) if exactly else None,
        )
        for path in [folder, *folder.rglob("*")]
    }


class Workflow:
    """Calls the cases. Each has a folder of data to itself, but for the chained ones, which share a call."""

    def __init__(self, folder, chosen, large=True):
        self.cases = chosen
        self.path = folder / "idioms.wdl"
        self._data = folder / "data"
        make_data(self._data / "earlier", large)
        for case in chosen:
            for declaration in () if case.chained else case.source.inputs or ():
                self._give(case, INPUTS[declaration.name])
        with tarfile.open(folder / "data.tar", "w") as archive:
            archive.add(self._data / "earlier", "made")
        self._before = {path.name: snapshot(path) for path in self._data.iterdir()}
        documents = sorted({case.document for case in chosen})
        for document in documents:
            shutil.copy(FOLDER / f"{document}.wdl", folder)
        lines = [
            "version 1.0",
            *(f'import "{document}.wdl" as of_{document}' for document in documents),
            "task earlier { input { File all } command <<< tar -xf ~{all} >>>",
            f'runtime {{ docker: "{IMAGE}" }} output {{',
            *(
                f"{'Array[File]' if isinstance(files, list) else 'File'} {name} = {_literal('made', files)}"
                for name, files in INPUTS.items()
            ),
            "} }",
            "workflow idioms {",
            f'call earlier {{ input: all = "{folder}/data.tar" }}',
            *map(self._call, chosen),
            "output {",
            "File earlier_names = earlier.names",
            *(
                f"{_written(output.type)} {case.name}__{output.name} = {case.name}.{output.name}"
                for case in chosen
                for output in case.source.outputs
            ),
            "} }",
        ]
        self.path.write_text("\n".join(lines) + "\n")

    def _give(self, case, files):
        """Copy these files to the case's folder, with their indexes."""
        for name in files if isinstance(files, list) else [files]:
            folder = (self._data / case.name / name).parent
            folder.mkdir(parents=True, exist_ok=True)
            for source in (self._data / "earlier").glob(f"{name}*"):
                shutil.copy(source, folder)

    def _call(self, case):
        names = [declaration.name for declaration in case.source.inputs or ()]
        values = [
            f"earlier.{name}" if case.chained else _literal(self._data / case.name, INPUTS[name])
            for name in names
        ]
        given = ", ".join(f"{name} = {value}" for name, value in zip(names, values, strict=True))
        return f"call of_{case.document}.{case.task} as {case.name}" + f" {{ input: {given} }}" * bool(given)

    def harmed(self):
        """For each case that changed the user's folder, the names that differ."""
        changes = {name: _differing(old, snapshot(self._data / name)) for name, old in self._before.items()}
        return {name: changed for name, changed in changes.items() if changed}

    def harmed_outputs(self, names_file):
        """What differs in the folder of the earlier call, given its output `names`."""
        made = snapshot(Path(names_file).parent, exactly=False)
        return _differing(snapshot(self._data / "earlier", exactly=False), made)


def _written(wdl_type):
    parameters = f"[{', '.join(map(_written, wdl_type.parameters))}]" * bool(wdl_type.parameters)
    return wdl_type.name + parameters + "+" * wdl_type.nonempty + "?" * wdl_type.optional


def _literal(folder, files):
    return json.dumps(
        [f"{folder}/{name}" for name in files] if isinstance(files, list) else f"{folder}/{files}"
    )


def _differing(before, after):
    return sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))


def observed(case, outputs):
    """A call's outputs in the form of `expected`."""
    return {
        output.name: _plain(outputs[output.name], "File" in _written(output.type))
        for output in case.source.outputs
    }


def _plain(value, is_file):
    if isinstance(value, list):
        return [_plain(item, is_file) for item in value]
    if not isinstance(value, str):
        return value
    return (_read(Path(value)) if is_file else value).replace(" " * _PADDING, "")


def _read(path):
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError) as error:
        return f"{path.name} cannot be read: {type(error).__name__}"
    return f"{path.name}: {content.decode().strip()}"


def run_hpcwdl(submit, folder, chosen, image, large=True):
    """Each case's outputs, or its failure as text, and the originals that were changed.

    `submit` takes the arguments of `hpcwdl submit` and gives what it printed. A failed run has no outputs,
    so the cases that did not fail then run again.
    """
    folder.mkdir()
    workflow, site = Workflow(folder, chosen, large), folder / "site.toml"
    images = f'[containers]\noffline = true\n[containers.images]\n{IMAGE} = "{image}"\n' if image else ""
    site.write_text(f'[defaults]\nmemory = "512M"\n{images}')
    options = ["--site", site, "--dir", folder / "run", "--wait", *([] if image else ["--no-container"])]
    printed = json.loads(submit(workflow.path, *options))
    harmed = workflow.harmed()
    if "tasks" in printed:
        failures = {
            key.removeprefix("idioms."): f"failed: {entry['reason']} {entry['stderr'][-300:]}".strip()
            for key, entry in printed["tasks"].items()
        }
        rest = [case for case in chosen if case.name not in failures]
        if len(rest) == len(chosen):
            raise RuntimeError(f"the workflow itself failed: {printed}")
        results, later = run_hpcwdl(submit, folder / "again", rest, image, large) if rest else ({}, {})
        return results | failures, later | harmed
    if changed := workflow.harmed_outputs(printed["idioms.earlier_names"]):
        harmed["earlier"] = changed
    results = {}
    for case in chosen:
        prefix = f"idioms.{case.name}__"
        results[case.name] = observed(
            case, {key.removeprefix(prefix): value for key, value in printed.items()}
        )
    return results, harmed
