import pytest

SAMPLES = r"""
version 1.1
workflow wf {
  input { File reads  String cure }
  scatter (i in range(5)) { call align { input: i = i, reads = reads, cure = cure } }
  call merge { input: bams = align.bam }
  output { File merged = merge.out  File linked = merge.link  Array[Int] numbers = align.number }
}
task align {
  input { Int i  File reads  String cure }
  command <<<
    echo "sample ~{i}, attempt $HPCWDL_ATTEMPT"
    printf '[bold]x[/red] \033]0;title\007\033[2J\n' >&2
    head -c 100000 /dev/zero > scratch.bin
    ln -s '~{reads}' reads.link
    if [ ~{i} = 0 ] && [ "$HPCWDL_ATTEMPT" = 0 ]; then exit 7; fi
    if [ ~{i} -ge 3 ] && [ ! -e '~{cure}' ]; then echo "s~{i}.fq is truncated ($FLAVOUR)" >&2; exit 42; fi
    echo ~{i} > out.bam
  >>>
  output { File bam = "out.bam"  Int number = i }
  runtime { maxRetries: 1  memory: "256 MiB" }
}
task merge {
  input { Array[File] bams }
  command <<< cat '~{sep("' '", bams)}' > all.bam; ln -s '~{bams[1]}' second.bam >>>
  output { File out = "all.bam"  File link = "second.bam" }
  runtime { memory: "256 MiB" }
}
"""


@pytest.fixture
def samples(tmp_path):
    """The arguments that submit a run into `run`. Shards 3 and 4 fail until the file `cure` exists."""
    (tmp_path / "wf.wdl").write_text(SAMPLES)
    (tmp_path / "reads.fq").write_text("ACGT\n")
    return ("submit", "wf.wdl", "reads=reads.fq", f"cure={tmp_path}/cure", "--dir", "run")


@pytest.fixture
def failed(hpcwdl, samples):
    return hpcwdl(*samples, "--wait", check=1, env={"FLAVOUR": "as submitted"})


@pytest.fixture
def one_task(tmp_path):
    """Writes t.wdl, with this command and these further sections."""

    def write(command, rest=""):
        (tmp_path / "t.wdl").write_text(
            f"version 1.2\ntask t {{\n command <<<\n{command}\n>>>\n {rest}\n}}\n"
        )
        return "t.wdl"

    return write


@pytest.fixture
def snapshot():
    """What a folder holds, to tell whether it was touched."""
    return lambda folder: {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}
