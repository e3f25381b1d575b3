"""Places on the genome, as people and programs write them."""

from __future__ import annotations

import re
from collections.abc import Iterable

import pandas as pd

from scident._arguments import listing

_CHROMOSOME = r"(?P<chromosome>(?:chr)?(?:\d{1,2}[LRAB]?|[XYZWM]|MT))"
# As in chr1:100-200, chr1:1,000, MYC_chr8_100_200 and 8:100-200. Gasperini's chr1.4081 is a serial number.
_PLACE = (
    rf"(?i)(?:^|[^A-Za-z\d])(?=chr|\w+:){_CHROMOSOME}(?::|[_.-](?=\d+[_.-]\d))"
    r"(?P<start>\d[\d,]*)(?:\s*[-\u2013_.:]+\s*(?P<end>\d[\d,]*))?"
)
_BUILDS = {
    "GRCh37": "grch37|hg19|b37",
    "GRCh38": "grch38|hg38",
    "CHM13": "chm13|hs1",
    "GRCm38": "grcm38|mm10",
    "GRCm39": "grcm39|mm39",
}
BUILD = rf"(?i)(?<![a-z\d])(?:{'|'.join(_BUILDS.values())})(?![a-z\d])"
# RefSeq's accessions of the human chromosomes, and of the mouse's.
_REFSEQ = {
    f"NC_{number:06}": str(name)
    for first, names in [
        (1, [*range(1, 23), "X", "Y"]),
        (12920, "M"),
        (67, [*range(1, 20), "X", "Y"]),
        (5089, "M"),
    ]
    for number, name in enumerate(names, first)
}


def chromosomes(names: pd.Series) -> pd.Series:
    """Spell chromosomes as UCSC does, whether or not they start with ``chr``.

    >>> chromosomes(pd.Series(["1", "x", "MT", "NC_000023.11", "GRCh38_chr2", "KI27.1"])).tolist()
    ['chr1', 'chrX', 'chrM', 'chrX', 'chr2', 'KI27.1']
    """
    names = names.str.replace(rf"{BUILD}_+", "", regex=True)
    accession = names.str.replace(r"\.\d+$", "", regex=True)
    names = names.mask(accession.isin(_REFSEQ), accession.map(_REFSEQ)).astype(object)
    bare = names.str.upper().str.removeprefix("CHR").str.lstrip("0").replace("MT", "M")
    return ("chr" + bare).where(names.str.fullmatch(_CHROMOSOME, case=False), names)


def places_in(texts: pd.Series) -> pd.DataFrame:
    """Return the ``chromosome``, ``start`` and ``end`` that each text holds. The first is blank if none.

    >>> places_in(pd.Series(["MYC_chr8:1,000-2,000", "chr1.4081_top_two"])).to_numpy().tolist()
    [['chr8', 1000.0, 2000.0], ['', nan, nan]]
    """
    found = texts.astype(object).str.extract(_PLACE).astype(object)
    start, end = (found[x].astype("string").str.replace(",", "").astype(float) for x in ("start", "end"))
    names = chromosomes(found["chromosome"].where(start.notna(), ""))
    return pd.DataFrame({"chromosome": names, "start": start, "end": end.fillna(start)})


def build_in(texts: Iterable[str]) -> str:
    """Return the genome build that these texts name, or a blank unless they name just one.

    >>> build_in(["guides_hg19.csv"]), build_in(["GRCh38, mapped to GRCh37"])
    ('GRCh37', '')
    """
    words = re.findall(BUILD, " ".join(texts))
    builds = [name for name, x in _BUILDS.items() if any(re.fullmatch(x, word, re.I) for word in words)]
    return builds[0] if len(builds) == 1 else ""


def require_known_chromosomes(genome: pd.DataFrame, names: pd.Series) -> None:
    """Refuse targets of which most lie on chromosomes that the genome lacks."""
    if (is_unknown := ~names.isin(genome["chromosome"])).mean() >= 0.5:
        raise ValueError(
            f"The targets lie on {listing(names[is_unknown].unique(), 3)}, and genome calls its chromosomes "
            f"{listing(genome['chromosome'].unique(), 3)}. Name them alike in both."
        )
