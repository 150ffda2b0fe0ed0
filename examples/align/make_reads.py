#!/usr/bin/env python3
"""Write a reference with its bwa index, and paired reads for a dozen samples, into data/."""

import argparse
import gzip
import random
import subprocess
from pathlib import Path

DATA = Path(__file__).parent / "data"
CORRUPT = "s08"
PAIRS, READ_LENGTH = 500, 100
COMPLEMENT = str.maketrans("ACGT", "TGCA")


def write_fastq(path: Path, reads: list[str], truncate: bool) -> None:
    text = "".join(f"@read{number}\n{read}\n+\n{'I' * len(read)}\n" for number, read in enumerate(reads))
    content = gzip.compress(text.encode(), mtime=0)
    path.write_bytes(content[: len(content) // 2] if truncate else content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repair", action="store_true", help=f"write only {CORRUPT}, and whole this time")
    repair = parser.parse_args().repair
    genome = "".join(random.Random(0).choices("ACGT", k=50_000))
    DATA.mkdir(exist_ok=True)
    if not repair:
        (DATA / "reference.fa").write_text(f">chr1\n{genome}\n")
        subprocess.run(["bwa", "index", DATA / "reference.fa"], check=True, capture_output=True)
    for sample in [CORRUPT] if repair else [f"s{number:02}" for number in range(1, 13)]:
        draw = random.Random(sample)
        starts = draw.choices(range(len(genome) - 400), k=PAIRS)
        fragments = [genome[start : start + draw.randint(250, 400)] for start in starts]
        mates = [fragment[-READ_LENGTH:].translate(COMPLEMENT)[::-1] for fragment in fragments]
        write_fastq(DATA / f"{sample}_1.fq.gz", [fragment[:READ_LENGTH] for fragment in fragments], False)
        write_fastq(DATA / f"{sample}_2.fq.gz", mates, truncate=sample == CORRUPT and not repair)


if __name__ == "__main__":
    main()
