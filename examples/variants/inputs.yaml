reference: data/reference.fa
samples:
  - {name: a, reads: data/a.fq}
  - {name: b, reads: data/b.fq}
  - {name: c, reads: data/c.fq}
