version 1.0

# Standard streams, pipes and processes in the background.

task reopen_stdout {
  command <<<
    set -euo pipefail
    echo one
    echo two > /dev/stdout
    echo three
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["one", "two", "three"] } }
}

task reopen_stderr {
  command <<<
    set -euo pipefail
    echo one >&2
    echo two > /dev/stderr
    echo three >&2
  >>>
  output { Array[String] complained = read_lines(stderr()) }
  runtime { docker: "tools" }
  meta { expected: { complained: ["one", "two", "three"] } }
}

task tee_to_stderr {
  command <<<
    set -euo pipefail
    echo first >&2
    echo both | tee /dev/stderr
  >>>
  output {
    Array[String] said = read_lines(stdout())
    Array[String] complained = read_lines(stderr())
  }
  runtime { docker: "tools" }
  meta { expected: { said: ["both"], complained: ["first", "both"] } }
}

task tool_writes_dev_stdout {
  command <<<
    set -euo pipefail
    echo header
    printf 'b\na\n' > list
    cp list /dev/stdout
    echo footer
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["header", "b", "a", "footer"] } }
}

task stdout_by_number {
  command <<<
    set -euo pipefail
    echo one
    echo two > /dev/fd/1
    echo three > /proc/self/fd/1
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["one", "two", "three"] } }
}

task pipe_through_dev_stdin {
  command <<<
    set -euo pipefail
    seq 3 | sort -r /dev/stdin | cat /dev/stdin
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["3", "2", "1"] } }
}

task stdin_is_empty {
  command <<<
    set -euo pipefail
    cat | wc -c
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["0"] } }
}

task large_stdout {
  command <<<
    set -euo pipefail
    seq 200000
    seq 200000 >&2
  >>>
  output {
    Int out = round(size(stdout()))
    Int err = round(size(stderr()))
  }
  runtime { docker: "tools" }
  meta { expected: { out: 1288895, err: 1288895 } }
}

task stdout_as_file {
  command <<<
    set -euo pipefail
    echo report
  >>>
  output { File report = stdout() }
  runtime { docker: "tools" }
  meta { expected: { report: "stdout: report" } }
}

task substituted_inputs {
  command <<<
    set -euo pipefail
    paste <(seq 2) <(seq 3 4)
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["1\t3", "2\t4"] } }
}

task tee_into_processes {
  command <<<
    set -euo pipefail
    seq 30000 | tee >(gzip | gzip -d | wc -l > count) >(md5sum | cut -c 1-8 > md5) > /dev/null
  >>>
  output {
    Int count = read_int("count")
    String md5 = read_string("md5")
  }
  runtime { docker: "tools" }
  meta {
    expected: { count: 30000, md5: "0a61f091" }
    cromwell: "it does not wait for a substituted process"
  }
}

task slow_substituted_output {
  command <<<
    set -euo pipefail
    echo late > >(sleep 0.5; gzip > out.gz)
  >>>
  output { File packed = "out.gz" }
  runtime { docker: "tools" }
  meta {
    expected: { packed: "out.gz: late" }
    cromwell: "it does not wait for a substituted process"
  }
}

task stderr_through_tee {
  command <<<
    set -euo pipefail
    { echo warning >&2; echo data; } 2> >(tee tool.log >&2) | cat
  >>>
  output {
    Array[String] said = read_lines(stdout())
    File log = "tool.log"
    Array[String] complained = read_lines(stderr())
  }
  runtime { docker: "tools" }
  meta { expected: { said: ["data"], log: "tool.log: warning", complained: ["warning"] } }
}

task exec_into_tee {
  command <<<
    set -euo pipefail
    exec > >(tee all.log) 2>&1
    echo one
    echo two >&2
  >>>
  output {
    Array[String] said = read_lines(stdout())
    File log = "all.log"
  }
  runtime { docker: "tools" }
  meta { expected: { said: ["one", "two"], log: "all.log: one\ntwo" } }
}

task named_pipes {
  command <<<
    set -euo pipefail
    mkfifo left right
    seq 2 > left &
    seq 3 4 > right &
    paste -d , left right
    wait
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["1,3", "2,4"] } }
}

task jobs_and_wait {
  command <<<
    set -euo pipefail
    for i in 1 2 3; do echo $i > part$i & pids+=($!); done
    for pid in "${pids[@]}"; do wait "$pid"; done
    cat part*
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["1", "2", "3"] } }
}

task monitor_left_running {
  command <<<
    set -euo pipefail
    (echo watching; sleep 60) > monitoring.log &
    until [ -s monitoring.log ]; do sleep 0.1; done
    echo done
  >>>
  output {
    Array[String] said = read_lines(stdout())
    File log = "monitoring.log"
  }
  runtime { docker: "tools" }
  meta { expected: { said: ["done"], log: "monitoring.log: watching" } }
}

task monitor_killed_on_exit {
  command <<<
    set -euo pipefail
    sleep 60 &
    trap "kill $!; echo tidied" EXIT
    echo done
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["done", "tidied"] } }
}

# SIGPIPE must not be ignored.
task pipe_closed_early {
  command <<<
    yes | head -n 1
    echo "${PIPESTATUS[0]}"
  >>>
  output {
    Array[String] said = read_lines(stdout())
    Array[String] complained = read_lines(stderr())
  }
  runtime { docker: "tools" }
  meta { expected: { said: ["y", "141"], complained: [] } }
}

task failure_in_the_middle {
  command <<<
    false
    echo on
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["on"] } }
}

task accepted_exit_code {
  command <<<
    set -euo pipefail
    echo none
    exit 3
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools"  continueOnReturnCode: [0, 3] }
  meta { expected: { said: ["none"] } }
}
