version 1.0

workflow genes {
  input {
    Array[File] lists
    Int top = 10
  }
  scatter (list in lists) {
    call lower { input: list = list }
  }
  call merge { input: lists = lower.lowered, top = top }
  output {
    File merged = merge.merged
  }
}

task lower {
  input {
    File list
  }
  command <<<
    tr A-Z a-z < "~{list}" > lowered.txt
  >>>
  output {
    File lowered = "lowered.txt"
  }
  runtime {
    docker: "ubuntu:22.04"
  }
}

task merge {
  input {
    Array[File] lists
    Int top
  }
  command <<<
    set -e
    sort -u "~{sep='" "' lists}" > sorted.txt
    head -n ~{top} sorted.txt > merged.txt
  >>>
  output {
    File merged = "merged.txt"
  }
  runtime {
    docker: "ubuntu:22.04"
  }
}
