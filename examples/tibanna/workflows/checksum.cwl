cwlVersion: v1.0
class: CommandLineTool
requirements:
  DockerRequirement:
    dockerPull: ubuntu:22.04
baseCommand: [sh, -c, 'head -n "$1" "$0" > top.txt && md5sum top.txt > top.txt.md5']
inputs:
  list: {type: File, inputBinding: {position: 1}}
  lines: {type: int, inputBinding: {position: 2}}
outputs:
  top:
    type: File
    outputBinding: {glob: top.txt}
    secondaryFiles: [.md5]
