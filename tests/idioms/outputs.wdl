version 1.0

# Outputs, globs and temporary files.

task glob_in_order {
  command <<<
    set -euo pipefail
    for n in 10 02 1; do echo $n > part_$n.txt; done
  >>>
  output { Array[File] parts = glob("part_*.txt") }
  runtime { docker: "tools" }
  meta { expected: { parts: ["part_02.txt: 02", "part_1.txt: 1", "part_10.txt: 10"] } }
}

task glob_in_folder {
  command <<<
    set -euo pipefail
    mkdir split
    cd split
    seq 2 | split -l 1 - chunk_
  >>>
  output { Array[File] chunks = glob("split/chunk_*") }
  runtime { docker: "tools" }
  meta { expected: { chunks: ["chunk_aa: 1", "chunk_ab: 2"] } }
}

task glob_of_nothing {
  command <<<
    true
  >>>
  output { Array[File] found = glob("*.bam") }
  runtime { docker: "tools" }
  meta { expected: { found: [] } }
}

task glob_leaves_inputs_out {
  input { File names }
  command <<<
    set -euo pipefail
    cp ~{names} copy.txt
  >>>
  output { Array[File] texts = glob("*.txt") }
  runtime { docker: "tools" }
  meta { expected: { texts: ["copy.txt: ann\nbob"] } }
}

task find_leaves_inputs_out {
  input { File names }
  command <<<
    set -euo pipefail
    cp ~{names} copy.txt
    find . -name '*.txt'
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["./copy.txt"] } }
}

task optional_output {
  command <<<
    set -euo pipefail
    echo here > a.txt
  >>>
  output {
    File? made = "a.txt"
    File? unmade = "b.txt"
  }
  runtime { docker: "tools" }
  meta { expected: { made: "a.txt: here" } }
}

task relative_link_as_output {
  command <<<
    set -euo pipefail
    mkdir deep
    echo result > deep/r.txt
    ln -s deep/r.txt latest.txt
  >>>
  output { File latest = "latest.txt" }
  runtime { docker: "tools" }
  meta { expected: { latest: "latest.txt: result" } }
}

task output_named_in_a_file {
  command <<<
    set -euo pipefail
    echo result > s1.txt
    echo s1.txt > NAME
  >>>
  output { File named = read_string("NAME") }
  runtime { docker: "tools" }
  meta { expected: { named: "s1.txt: result" } }
}

task outputs_listed_by_find {
  command <<<
    set -euo pipefail
    mkdir out
    echo 1 > out/a
    echo 2 > out/b
    find "$PWD/out" -type f | sort > list
  >>>
  output { Array[File] listed = read_lines("list") }
  runtime { docker: "tools" }
  meta { expected: { listed: ["a: 1", "b: 2"] } }
}

task move_from_tmpdir {
  command <<<
    set -euo pipefail
    scratch=$(mktemp -d)
    seq 2 | sort -r -T "$scratch" > "$scratch/sorted"
    mv "$scratch/sorted" .
    rm -r "$scratch"
  >>>
  output { File sorted = "sorted" }
  runtime { docker: "tools" }
  meta { expected: { sorted: "sorted: 2\n1" } }
}

task move_written_file {
  command <<<
    set -euo pipefail
    mv ~{write_lines(["a", "b"])} samples.list
    echo c >> samples.list
    cat samples.list
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["a", "b", "c"] } }
}

task append_to_written_file {
  File list = write_lines(["a", "b"])
  command <<<
    set -euo pipefail
    echo c >> ~{list}
    cat ~{list}
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["a", "b", "c"] } }
}

task here_document {
  command <<<
    set -euo pipefail
    cat > run.sh <<'END'
    #!/bin/sh
    echo "got $1"
    END
    chmod +x run.sh
    ./run.sh it
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["got it"] } }
}

task read_only_output {
  command <<<
    set -euo pipefail
    mkdir db
    echo fixed > db/a
    chmod -R a-w db/a
  >>>
  output { File fixed = "db/a" }
  runtime { docker: "tools" }
  meta { expected: { fixed: "a: fixed" } }
}
