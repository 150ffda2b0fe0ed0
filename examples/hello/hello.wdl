version 1.1

task hello {
  input {
    String name
    String greeting = "Hello"
  }

  command <<<
    cat <<'END'
    ~{greeting}, ~{name}!
    END
  >>>

  runtime {
    cpu: 1
    memory: "256 MiB"
    time_minutes: 1
  }

  output {
    String message = read_string(stdout())
    Int cpus = wdl.runtime.cpu
  }
}
