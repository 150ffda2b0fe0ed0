"""Which files are indexes of others, and so are of use only beside them."""

import os
import re

# Added to the data's whole name: reads.bam.bai, ref.fa.bwt.2bit.64.
_ADDED = re.compile(
    r"(.+?)\.(?:bai|crai|csi|tbi|pbi|sbi|fai|gzi|idx|dict|md5|amb|ann|alt|bwt|pac|sa|0123|bwt\.2bit\.64)"
)
# In the place of its extension: reads.bai, ref.dict.
_REPLACED = {
    ".bai": (".bam",),
    ".crai": (".cram",),
    ".dict": (".fa", ".fasta", ".fna", ".fa.gz", ".fasta.gz", ".fna.gz"),
    ".bim": (".bed",),
    ".fam": (".bed",),
    ".pvar": (".pgen",),
    ".psam": (".pgen",),
}


def data_names(name: str) -> list[str]:
    """The names that the data would have, if this is the name of an index."""
    stem, extension = os.path.splitext(name)
    added = _ADDED.fullmatch(name)
    return ([added[1]] if added else []) + [stem + other for other in _REPLACED.get(extension, ())]
