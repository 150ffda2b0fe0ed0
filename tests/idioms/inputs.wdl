version 1.0

# Commands that treat an input as their own. Each runs on a user's file and on an earlier call's output.

task move_here {
  input { File reads }
  command <<<
    set -euo pipefail
    mv ~{reads} r1.fastq
    grep -c '^@' r1.fastq
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["2"] } }
}

task move_and_output {
  input { File names }
  command <<<
    set -euo pipefail
    mv "~{names}" kept.txt
  >>>
  output { File kept = "kept.txt" }
  runtime { docker: "tools" }
  meta { expected: { kept: "kept.txt: ann\nbob" } }
}

task move_unless_zipped {
  input { File reads }
  command <<<
    if [[ "~{reads}" == *.gz ]]; then gunzip -c ~{reads} > r1.fastq; else mv ~{reads} r1.fastq; fi
    head -n 1 r1.fastq
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["@r1"] } }
}

task move_array_into_folder {
  input { Array[File] lanes }
  command <<<
    set -euo pipefail
    mkdir lanes
    mv ~{sep=" " lanes} lanes/
    cat lanes/*
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["one", "two"] } }
}

task move_in_loop {
  input { Array[File] lanes }
  command <<<
    set -euo pipefail
    files=(~{sep=" " lanes})
    for file in "${files[@]}"; do mv "$file" "my_$(basename "$file")"; done
  >>>
  output { Array[File] moved = glob("my_*") }
  runtime { docker: "tools" }
  meta { expected: { moved: ["my_L1.txt: one", "my_L2.txt: two"] } }
}

task move_listed_files {
  input { Array[File] lanes }
  command <<<
    set -euo pipefail
    mkdir all
    xargs -I{} mv {} all/ < ~{write_lines(lanes)}
    ls all
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["L1.txt", "L2.txt"] } }
}

task move_then_append {
  input { File names }
  command <<<
    set -euo pipefail
    mv ~{names} list.txt
    echo cy >> list.txt
  >>>
  output { File list = "list.txt" }
  runtime { docker: "tools" }
  meta { expected: { list: "list.txt: ann\nbob\ncy" } }
}

task move_then_gunzip {
  input { File zipped }
  command <<<
    set -euo pipefail
    mv ~{zipped} in.txt.gz
    gunzip in.txt.gz
    cat in.txt
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["unpacked"] } }
}

task move_then_find {
  input { Array[File] lanes }
  command <<<
    set -euo pipefail
    mkdir in
    mv ~{sep=" " lanes} in
    find in -type f | sort
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["in/L1.txt", "in/L2.txt"] } }
}

task move_then_tar {
  input { Array[File] lanes }
  command <<<
    set -euo pipefail
    mkdir pack
    mv ~{sep=" " lanes} pack
    tar -czf pack.tgz pack
    tar -xzOf pack.tgz pack/L2.txt
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["two"] } }
}

task tar_listed_files {
  input { Array[File] lanes }
  command <<<
    set -euo pipefail
    tar -cf lanes.tar -T ~{write_lines(lanes)}
    tar -xOf lanes.tar
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["one", "two"] } }
}

task move_index_beside_bam {
  input { File bam  File distant_bai }
  command <<<
    set -euo pipefail
    mv ~{distant_bai} ~{bam}.bai
    samtools view -c ~{bam} chr1:1-10
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["1"] } }
}

task rename_in_place {
  input { File names }
  command <<<
    set -euo pipefail
    mv ~{names} ~{names}.old
    cat ~{names}.old
    test -e ~{names} || echo gone
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["ann", "bob", "gone"] } }
}

task replace_with_sorted {
  input { File names }
  command <<<
    set -euo pipefail
    sort -r ~{names} > tmp && mv tmp ~{names}
    cat ~{names}
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["bob", "ann"] } }
}

task remove_after_use {
  input { File reads }
  command <<<
    set -euo pipefail
    wc -l < ~{reads}
    rm ~{reads}
    test -e ~{reads} || echo gone
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["8", "gone"] } }
}

task remove_inputs_folder {
  input { Array[File] lanes }
  command <<<
    set -euo pipefail
    cat ~{sep=" " lanes}
    rm -r "$(dirname ~{lanes[0]})"
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["one", "two"] } }
}

task add_extension {
  input { File zipped }
  command <<<
    set -euo pipefail
    mv "~{zipped}" "~{zipped}".fastq.gz
    gunzip "~{zipped}".fastq.gz
    cat "~{zipped}".fastq
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["unpacked"] } }
}

task untar_and_remove {
  input { File archive }
  command <<<
    set -euo pipefail
    mkdir genome
    tar -xf "~{archive}" -C genome --strip-components 1
    rm "~{archive}"
    cat genome/part.txt
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["part"] } }
}

task gunzip_in_place {
  input { File zipped }
  command <<<
    set -euo pipefail
    gunzip ~{zipped}
    cat ~{sub(zipped, "\\.gz$", "")}
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["unpacked"] } }
}

task gunzip_through_variable {
  input { File zipped }
  command <<<
    set -euo pipefail
    packed="~{zipped}"
    gzip -d "$packed"
    cat "${packed%.gz}"
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["unpacked"] } }
}

# Without `set -e`, a refusal by gunzip would go unnoticed.
task gunzip_unchecked {
  input { File zipped }
  command <<<
    file=~{zipped}
    gunzip $file
    cat ${file%.gz}
    echo end
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["unpacked", "end"] } }
}

task gzip_in_place {
  input { File names }
  command <<<
    set -euo pipefail
    gzip ~{names}
    mv ~{names}.gz names.txt.gz
  >>>
  output { File packed = "names.txt.gz" }
  runtime { docker: "tools" }
  meta { expected: { packed: "names.txt.gz: ann\nbob" } }
}

task gzip_keeping {
  input { File names }
  command <<<
    set -euo pipefail
    gzip -k ~{names}
    gzip -dc ~{names}.gz | cat - ~{names} | wc -l
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["4"] } }
}

task gzip_each {
  input { Array[File] lanes }
  command <<<
    set -euo pipefail
    for lane in ~{sep=" " lanes}; do gzip "$lane"; cat "$lane.gz" >> all.gz; done
  >>>
  output { File joined = "all.gz" }
  runtime { docker: "tools" }
  meta { expected: { joined: "all.gz: one\ntwo" } }
}

task bgzip_and_tabix {
  input { File vcf }
  command <<<
    set -euo pipefail
    bgzip ~{vcf}
    tabix -p vcf ~{vcf}.gz
    tabix ~{vcf}.gz chr1:15-25 | cut -f 2
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["20"] } }
}

task untar_beside {
  input { File archive }
  command <<<
    set -euo pipefail
    folder=$(dirname ~{archive})
    tar -xzf ~{archive} -C "$folder"
    rm ~{archive}
    cat "$folder/index/part.txt"
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["part"] } }
}

task soft_link {
  input { File fasta }
  command <<<
    set -euo pipefail
    ln -s ~{fasta} genome.fa
    samtools faidx genome.fa
    cut -f 1,2 genome.fa.fai
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["chr1\t60"] } }
}

task soft_link_as_output {
  input { File names }
  command <<<
    set -euo pipefail
    ln -s ~{names} result.txt
  >>>
  output { String text = read_string("result.txt") }
  runtime { docker: "tools" }
  meta {
    expected: { text: "ann\nbob" }
    cromwell: "it follows a link that a container made as if the host had made it"
  }
}

task hard_link {
  input { File names }
  command <<<
    set -euo pipefail
    ln ~{names} mine.txt
  >>>
  output { File mine = "mine.txt" }
  runtime { docker: "tools" }
  meta { expected: { mine: "mine.txt: ann\nbob" } }
}

task link_index_beside_bam {
  input { File bam  File distant_bai }
  command <<<
    set -euo pipefail
    ln -sf ~{distant_bai} "$(dirname ~{bam})/aln.bam.bai"
    samtools idxstats ~{bam} | head -n 1 | cut -f 3
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["2"] } }
}

task link_then_append {
  input { File names }
  command <<<
    set -euo pipefail
    ln -s ~{names} list.txt
    echo cy >> list.txt
    cat list.txt
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["ann", "bob", "cy"] } }
}

task copy_then_append {
  input { File names }
  command <<<
    set -euo pipefail
    cp ~{names} list.txt
    echo cy >> list.txt
    cat list.txt
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["ann", "bob", "cy"] } }
}

# `cp -r` copies a link as a link.
task copy_recursively_then_append {
  input { File names }
  command <<<
    set -euo pipefail
    mkdir db
    cp -r ~{names} db/
    echo cy >> db/names.txt
    cat db/names.txt ~{names} | wc -l
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["5"] } }
}

task sed_in_place {
  input { File fasta }
  command <<<
    set -euo pipefail
    sed -i 's/^>chr/>/' ~{fasta}
    head -n 1 ~{fasta}
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: [">1"] } }
}

task sed_with_backup {
  input { File names }
  command <<<
    set -euo pipefail
    sed -i.bak 1d ~{names}
    cat ~{names} ~{names}.bak
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["bob", "ann", "bob"] } }
}

task edit_and_output_input {
  input { File names }
  command <<<
    set -euo pipefail
    sed -i s/ann/amy/ ~{names}
  >>>
  output { File edited = names }
  runtime { docker: "tools" }
  meta {
    expected: { edited: "names.txt: amy\nbob" }
    cromwell: "in the output section it takes an input for the original, not for the task's copy"
  }
}

task append {
  input { File names }
  command <<<
    set -euo pipefail
    echo cy >> "~{names}"
    cat ~{names}
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["ann", "bob", "cy"] } }
}

task append_through_variable {
  input { File names }
  command <<<
    LIST=~{names}
    printf 'cy\n' >> ${LIST}
    wc -l < $LIST
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["3"] } }
}

task append_with_tee {
  input { File names }
  command <<<
    set -euo pipefail
    echo cy | tee -a ~{names} > /dev/null
    tail -n 1 ~{names}
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["cy"] } }
}

task overwrite {
  input { File names }
  command <<<
    set -euo pipefail
    kept=$(grep b ~{names})
    echo "$kept" > ~{names}
    cat ~{names}
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["bob"] } }
}

task sort_onto_itself {
  input { File names }
  command <<<
    set -euo pipefail
    sort -r -o ~{names} ~{names}
    cat ~{names}
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["bob", "ann"] } }
}

# Nothing in the command's text tells of the change.
task script_appends {
  input { File names  File script }
  command <<<
    set -euo pipefail
    bash ~{script} ~{names}
    cat ~{names}
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta {
    expected: { said: ["ann", "bob", "signed"] }
    only: "container"
  }
}

task chmod_script {
  input { File script }
  command <<<
    set -euo pipefail
    chmod +x ~{script}
    ~{script} note.txt
    cat note.txt
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["signed"] } }
}

# Silences htslib's warning that the index is older than the data.
task touch_index {
  input { File bam  File bai }
  command <<<
    set -euo pipefail
    touch ~{bai}
    samtools view -c ~{bam} chr1
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["2"] } }
}

task faidx {
  input { File fasta }
  command <<<
    set -euo pipefail
    samtools faidx ~{fasta}
    cut -f 1,2 ~{fasta}.fai
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["chr1\t60"] } }
}

task faidx_as_output {
  input { File fasta }
  command <<<
    set -euo pipefail
    samtools faidx ~{fasta}
  >>>
  output { File index = fasta + ".fai" }
  runtime { docker: "tools" }
  meta {
    expected: { index: "ref.fa.fai: chr1\t60\t6\t60\t61" }
    cromwell: "in the output section it takes an input for the original, not for the task's copy"
  }
}

# The user's folder has an index already, which must not be rewritten.
task faidx_over_old_index {
  input { File indexed_fasta }
  command <<<
    set -euo pipefail
    samtools faidx ~{indexed_fasta}
    cut -f 1,2 ~{indexed_fasta}.fai
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["chr2\t8"] } }
}

task bwa_index {
  input { File fasta  File reads }
  command <<<
    set -euo pipefail
    ref="~{fasta}"
    bwa index "~{fasta}"
    bwa mem "$ref" ~{reads} | samtools view -c -F 4
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["2"] } }
}

task index_bam {
  input { File bam }
  command <<<
    set -euo pipefail
    samtools index ~{bam}
    samtools view -c ~{bam} chr1:1-10
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["1"] } }
}

task dictionary_beside {
  input { File fasta }
  command <<<
    set -euo pipefail
    fasta=~{fasta}
    samtools dict "$fasta" > "${fasta%.fa}.dict"
    grep -c ^@SQ "$(dirname "$fasta")/ref.dict"
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["1"] } }
}

task work_in_inputs_folder {
  input { Array[File] lanes }
  command <<<
    set -euo pipefail
    here=$PWD
    cd "$(dirname ~{lanes[0]})"
    cat L*.txt > all.txt
    mv all.txt "$here"
  >>>
  output { File all = "all.txt" }
  runtime { docker: "tools" }
  meta { expected: { all: "all.txt: one\ntwo" } }
}

task declared_index {
  input { File bam  File bai }
  command <<<
    set -euo pipefail
    samtools view -c ~{bam} chr1:1-10
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["1"] } }
}

task undeclared_index {
  input { File indexed_fasta }
  command <<<
    set -euo pipefail
    cut -f 1 ~{indexed_fasta}.fai
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta {
    expected: { said: ["chr2"] }
    cromwell: "it gives a task only the files that it declares"
  }
}

task inputs_of_one_name {
  input { Array[File] namesakes }
  command <<<
    set -euo pipefail
    for file in ~{sep=" " namesakes}; do sed -i "s/^/from /" "$file"; cat "$file"; done
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["from a", "from b"] } }
}

task name_with_space {
  input { File spaced }
  command <<<
    set -euo pipefail
    mv "~{spaced}" .
    cat "~{basename(spaced)}"
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["spaced"] } }
}

# Of a link, `stat` gives the link's own size.
task size_of_input {
  input { File names }
  command <<<
    set -euo pipefail
    stat -c %s ~{names}
  >>>
  output { Boolean agrees = read_int(stdout()) == round(size(names)) }
  runtime { docker: "tools" }
  meta { expected: { agrees: true } }
}

task move_resolved_path {
  input { File names }
  command <<<
    set -euo pipefail
    real=$(readlink -f ~{names})
    mv "$real" mine.txt
    cat mine.txt
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["ann", "bob"] } }
}

task unpack_in_function {
  input { File zipped }
  command <<<
    set -euo pipefail
    unpack() { gunzip -f "$1"; cat "${1%.gz}"; }
    unpack ~{zipped}
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["unpacked"] } }
}

task edit_listed_files {
  input { Array[File] lanes }
  command <<<
    set -euo pipefail
    while read -r file; do echo end >> "$file"; cat "$file"; done < ~{write_lines(lanes)}
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["one", "end", "two", "end"] } }
}

task find_in_inputs_folder {
  input { Array[File] lanes }
  command <<<
    set -euo pipefail
    find "$(dirname ~{lanes[0]})" -type f -name '*.txt' -exec gzip {} +
    gzip -dc ~{lanes[1]}.gz
  >>>
  output { Array[String] said = read_lines(stdout()) }
  runtime { docker: "tools" }
  meta { expected: { said: ["two"] } }
}

task pass_input_through {
  input { File names }
  command <<<
    true
  >>>
  output { File same = names }
  runtime { docker: "tools" }
  meta { expected: { same: "names.txt: ann\nbob" } }
}
