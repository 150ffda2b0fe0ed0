version 1.1

struct Sample {
  String name
  File reads
}

workflow variants {
  input {
    File reference
    Array[Sample] samples
  }

  call index { input: reference }

  scatter (sample in samples) {
    call align { input: sample, fasta = index.fasta, index_files = index.files }
    call sort { input: name = sample.name, unsorted = align.bam }
  }

  scatter (region in index.regions) {
    call call_region { input: region, fasta = index.fasta, bams = sort.bam, index_files = flatten([index.files, sort.bai]) }
  }

  call merge { input: parts = call_region.calls }

  output {
    Array[File] bams = sort.bam
    File vcf = merge.vcf
  }
}

task index {
  input {
    File reference
  }

  command <<<
    set -euo pipefail
    cp "~{reference}" reference.fa
    bwa index reference.fa
    samtools faidx reference.fa
    cut -f1 reference.fa.fai > regions.txt
  >>>

  runtime {
    memory: "512 MiB"
    time_minutes: 5
  }

  output {
    File fasta = "reference.fa"
    Array[File] files = glob("reference.fa.*")
    Array[String] regions = read_lines("regions.txt")
  }
}

task align {
  input {
    Sample sample
    File fasta
    Array[File] index_files
  }

  command <<<
    set -euo pipefail
    bwa mem -t ~{wdl.runtime.cpu} -R '@RG\tID:~{sample.name}\tSM:~{sample.name}' "~{fasta}" "~{sample.reads}" |
      samtools view --bam -o unsorted.bam
  >>>

  runtime {
    cpu: 2
    memory: "512 MiB"
    time_minutes: 5
  }

  output {
    File bam = "unsorted.bam"
  }
}

task sort {
  input {
    String name
    File unsorted
  }

  command <<<
    set -euo pipefail
    samtools sort -m ~{wdl.runtime.memory / 2} -T "$TMPDIR/sort" -o "~{name}.bam" "~{unsorted}"
    samtools index "~{name}.bam"
  >>>

  runtime {
    memory: "512 MiB"
    time_minutes: 5
  }

  output {
    File bam = "~{name}.bam"
    File bai = "~{name}.bam.bai"
  }
}

task call_region {
  input {
    String region
    File fasta
    Array[File] bams
    Array[File] index_files
  }

  command <<<
    set -euo pipefail
    bcftools mpileup -Ou --fasta-ref "~{fasta}" --regions "~{region}" --bam-list "~{write_lines(bams)}" |
      bcftools call --multiallelic-caller --variants-only -Ob -o calls.bcf
  >>>

  runtime {
    memory: "512 MiB"
    time_minutes: 5
  }

  output {
    File calls = "calls.bcf"
  }
}

task merge {
  input {
    Array[File] parts
  }

  command <<<
    bcftools concat --file-list "~{write_lines(parts)}" -o variants.vcf
  >>>

  runtime {
    memory: "512 MiB"
    time_minutes: 5
  }

  output {
    File vcf = "variants.vcf"
  }
}
