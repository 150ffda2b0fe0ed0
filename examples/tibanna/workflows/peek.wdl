workflow peek {
  File list
  Boolean from_end
  if (from_end) {
    call line as last { input: list = list, program = "tail" }
  }
  if (!from_end) {
    call line as first { input: list = list, program = "head" }
  }
}

task line {
  File list
  String program
  command {
    ${program} -n 1 "${list}" > line.txt
  }
  output {
    File found = "line.txt"
  }
  runtime {
    docker: "ubuntu:22.04"
  }
}
