template:
  name: carbons
  inputs:
    - url: "data/{% DRUG %}.txt"
      path: /in/drug.txt
  volumes: [/work]
  executors:
    - image: ubuntu:22.04
      command: [tail, -n, 1, /in/drug.txt]
      stdout: /work/formula
    - image: ubuntu:22.04
      command: [sh, -c, 'echo "$DRUG $(tr -cd C | wc -c)" > /out/carbons.txt']
      stdin: /work/formula
  outputs:
    - path: /out/carbons.txt
      url: "results/{% DRUG %}.carbons"
  resources:
    cpu_cores: 1
    ram_gb: 0.5
    backend_parameters: {time: 10m}
vars:
  - DRUG: aspirin
  - DRUG: caffeine
