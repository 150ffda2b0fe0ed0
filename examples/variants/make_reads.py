#!/usr/bin/env python3
"""Write a reference, reads of three samples with planted variants, and a list of those, into data/."""

import random
from pathlib import Path

DATA = Path(__file__).parent / "data"
CHROMOSOMES, LENGTH = ("chr1", "chr2", "chr3", "chr4"), 5000
READ_LENGTH, DEPTH = 100, 20
SAMPLES = ("a", "b", "c")


def main() -> None:
    draw = random.Random(1)
    DATA.mkdir(exist_ok=True)
    reference = {name: draw.choices("ACGT", k=LENGTH) for name in CHROMOSOMES}
    (DATA / "reference.fa").write_text(
        "".join(f">{name}\n{''.join(reference[name])}\n" for name in reference)
    )
    sites = {name: draw.sample(range(300, LENGTH - 300, 150), 2 * len(SAMPLES)) for name in CHROMOSOMES}
    planted = []
    for sample in SAMPLES:
        with open(DATA / f"{sample}.fq", "w") as fastq:
            for name in CHROMOSOMES:
                bases = list(reference[name])
                for site in (sites[name].pop(), sites[name].pop()):
                    bases[site] = draw.choice("ACGT".replace(bases[site], ""))
                    planted.append((name, site + 1, reference[name][site], bases[site], sample))
                for number in range(LENGTH * DEPTH // READ_LENGTH):
                    start = draw.randrange(LENGTH - READ_LENGTH)
                    read = "".join(bases[start : start + READ_LENGTH])
                    print(f"@{name}.{number}", read, "+", "I" * READ_LENGTH, sep="\n", file=fastq)
    (DATA / "planted.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in sorted(planted)))


if __name__ == "__main__":
    main()
