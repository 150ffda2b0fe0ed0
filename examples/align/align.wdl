version 1.1

task align {
  input {
    String sample
    File reads_1
    File reads_2
    File reference  # with its bwa index beside it
    Int cpu = 2
  }

  command <<<
    set -euo pipefail
    # bwa takes a truncated file for a short one.
    gzip --test "~{reads_1}" "~{reads_2}"
    bwa mem -t ~{wdl.runtime.cpu} -R '@RG\tID:~{sample}\tSM:~{sample}' \
        "~{reference}" "~{reads_1}" "~{reads_2}" |
      samtools sort -m 100M -T "$TMPDIR/sort" -o "~{sample}.bam"
    samtools index "~{sample}.bam"
    samtools view --count --exclude-flags UNMAP,SECONDARY,SUPPLEMENTARY "~{sample}.bam"
  >>>

  runtime {
    cpu: cpu
    memory: "512 MiB"
    time_minutes: 5
  }

  output {
    File bam = "~{sample}.bam"
    File bai = "~{sample}.bam.bai"
    Int mapped_reads = read_int(stdout())
    Int threads = wdl.runtime.cpu
  }
}
