version 1.1

# A step that only takes time, with the resources that its caller gives. It passes on a sum.

task step {
  input {
    Array[Int] numbers
    Int seconds = 2
    Int cpus = 1
    Int mebibytes = 512
    Int minutes = 5
    Int gpus = 0
  }
  command <<<
    sleep ~{seconds}
    echo $((~{sep(" + ", numbers)} + 1))
  >>>
  runtime {
    cpu: cpus
    memory: "~{mebibytes} MiB"
    time_minutes: minutes
    gpuCount: gpus
  }
  output { Int sum = read_int(stdout()) }
}
