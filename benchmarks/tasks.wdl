version 1.0

# The tasks that the benchmark's workflows call.

task square {
  input {
    Int i
    Int seconds = 0
    Int mebibytes = 512
    Array[String] unused = []
    String image = ""
  }
  command <<<
    ~{if seconds > 0 then "sleep ~{seconds}" else ""}
    echo $((~{i} * ~{i})) > part.txt
  >>>
  runtime {
    cpu: 1
    memory: "~{mebibytes} MiB"
    docker: image
  }
  output { File part = "part.txt" }
}

task copy {
  input {
    File part
    String image = ""
  }
  command <<< echo $(< '~{part}') > copy.txt >>>
  runtime {
    cpu: 1
    memory: "512 MiB"
    docker: image
  }
  output { File copied = "copy.txt" }
}

task total {
  input {
    Array[File] parts
    Int plus = 0
    String image = ""
  }
  command <<<
    sum=~{plus}
    while read -r part; do read -r value < "$part"; sum=$((sum + value)); done < '~{write_lines(parts)}'
    echo $sum > sum.txt
  >>>
  runtime {
    cpu: 1
    memory: "512 MiB"
    docker: image
  }
  output {
    File part = "sum.txt"
    Int sum = read_int("sum.txt")
  }
}
