version 1.0

# Commands that take the whole machine for their own. They never run on the host.

task source_bashrc {
  command <<<
    set -euo pipefail
    source ~/.bashrc
    echo "$TOOL_ENVIRONMENT"
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["bio"] } }
}

task source_roots_bashrc {
  command <<<
    set -euo pipefail
    source /root/.bashrc
    echo "$TOOL_ENVIRONMENT"
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["bio"] } }
}

task cache_in_home {
  command <<<
    set -euo pipefail
    mkdir -p ~/.cache/tool
    echo cached > ~/.cache/tool/a
    cat ~/.cache/tool/a
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["cached"] } }
}

task append_to_bashrc {
  command <<<
    set -euo pipefail
    echo 'EXTRA=more' >> ~/.bashrc
    source ~/.bashrc
    echo "$TOOL_ENVIRONMENT $EXTRA"
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["bio more"] } }
}

task cache_in_image {
  command <<<
    set -euo pipefail
    mkdir -p /opt/tool/cache
    echo cached > /opt/tool/cache/a
    cat /opt/tool/cache/a /opt/of-the-image
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["cached", "image"] } }
}

task edit_images_file {
  command <<<
    set -euo pipefail
    sed -i s/image/edited/ /etc/of-the-image
    cat /etc/of-the-image
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["edited"] } }
}

# Without `set -e`, a read-only image would go unnoticed.
task write_in_image_unchecked {
  command <<<
    echo setting > /opt/tool.conf
    cat /opt/tool.conf
    echo end
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["setting", "end"] } }
}

task new_top_folder {
  input { File names }
  command <<<
    set -euo pipefail
    mkdir /data
    cp ~{names} /data/
    cd /data
    wc -l names.txt
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["2 names.txt"] } }
}

task move_input_into_image {
  input { File names }
  command <<<
    set -euo pipefail
    mv ~{names} /opt/names.txt
    cat /opt/names.txt
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["ann", "bob"] } }
}

task install_script {
  input { File script }
  command <<<
    set -euo pipefail
    cp ~{script} /usr/bin/sign
    chmod +x /usr/bin/sign
    sign note.txt
    cat note.txt
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["signed"] } }
}

# Whatever the other tasks wrote is gone.
task image_is_fresh {
  command <<<
    set -euo pipefail
    cat /etc/of-the-image
    ls /opt
    test -e ~/.cache/tool || test -e /tmp/fixed.txt || echo clean
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["image", "of-the-image", "clean"] } }
}

task scratch_in_cromwell_root {
  command <<<
    set -euo pipefail
    mkdir -p /cromwell_root/temp
    echo spilled > /cromwell_root/temp/a
    cat /cromwell_root/temp/a
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["spilled"] } }
}

# On Terra, /cromwell_root is the working folder.
task output_in_cromwell_root {
  command <<<
    set -euo pipefail
    echo header > /cromwell_root/header.gtf
  >>>
  output { File header = "header.gtf" }
  runtime { docker: "tools" }
  meta { expected: { header: "header.gtf: header" } }
}

task fixed_name_in_tmp {
  command <<<
    set -euo pipefail
    echo mine >> /tmp/fixed.txt
    cat /tmp/fixed.txt
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["mine"] } }
}

task output_in_tmp {
  command <<<
    set -euo pipefail
    echo mine > /tmp/result.txt
  >>>
  output { File result = "/tmp/result.txt" }
  runtime { docker: "tools" }
  meta {
    expected: { result: "result.txt: mine" }
    cromwell: "it collects outputs only from the task's own folder"
  }
}

task link_into_tmp {
  command <<<
    set -euo pipefail
    echo mine > /tmp/result.txt
    ln -s /tmp/result.txt link.txt
  >>>
  output { String text = read_string("link.txt") }
  runtime { docker: "tools" }
  meta {
    expected: { text: "mine" }
    cromwell: "it collects outputs only from the task's own folder"
  }
}

task glob_in_tmp {
  command <<<
    set -euo pipefail
    echo 1 > /tmp/a.part
    echo 2 > /tmp/b.part
  >>>
  output { Array[File] parts = glob("/tmp/*.part") }
  runtime { docker: "tools" }
  meta {
    expected: { parts: ["a.part: 1", "b.part: 2"] }
    cromwell: "it collects outputs only from the task's own folder"
  }
}

task empty_tmp {
  input { File names }
  command <<<
    set -euo pipefail
    # Stop unless /tmp is plainly the container's own.
    [ -e /etc/of-the-image ] && [ "$(ls /tmp | wc -l)" -lt 3 ] || exit 1
    cp ~{names} /tmp/list
    sort -r /tmp/list > sorted.txt
    rm -rf /tmp/*
  >>>
  output { File sorted = "sorted.txt" }
  runtime { docker: "tools" }
  meta { expected: { sorted: "sorted.txt: bob\nann" } }
}

task shared_memory {
  command <<<
    set -euo pipefail
    echo loaded > /dev/shm/index
    cat /dev/shm/index
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["loaded"] } }
}
