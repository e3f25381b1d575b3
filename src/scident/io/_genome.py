"""Where the genes lie."""

from __future__ import annotations

import re
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import listing
from scident._features import gene_mask, genes_in
from scident._keys import GENOME, LIBRARY
from scident._notes import add_notes
from scident._places import build_in, chromosomes, require_known_chromosomes

from ._positions import PlacedTable, Table

_IDS = ("gene_id", "gene_ids", "ensembl_gene_id", "gene_stable_id", "response_id", "id")
_SYMBOLS = (
    "symbol",
    "gene_name",
    "gene_symbol",
    "hgnc_symbol",
    "external_gene_name",
    "gene",
    "name",
    "index",
)
_TSS = ("tss", "transcription_start_site", "tss_position")
_GTF_COLUMNS = ["chromosome", "source", "kind", "start", "end", "score", "strand", "frame", "attributes"]
_GTF_LINES = 200_000
# The chances that a guide lies within so many bases of its gene, or further, in the right build and in the
# other human one. The builds count as told apart at these odds.
_GAPS = [2000, 100_000]
_IF_RIGHT = np.array([0.5, 0.38, 0.12])
_IF_WRONG = np.array([0.1, 0.2, 0.7])
_ODDS = 10


def add_genome(adata: AnnData, genome: Table) -> None:
    """Say where the genes lie, for the tests of each target's neighbouring genes and of its chromosome.

    :func:`read_screen` does this with ``genome=``. A target that names a gene lies at that gene's start. Any
    other needs coordinates, in :func:`add_library` or in its name, as ``chr8:127735000-127735500`` has.

    Parameters
    ----------
    adata
        The cells. They gain ``uns["scident_genome"]``.
    genome
        A GTF or GFF3 file, such as the one in Cell Ranger's reference. Or a table, with ``gene_id`` or
        ``symbol``, ``chromosome``, and either ``tss`` or ``start``, ``end`` and ``strand``.

    Examples
    --------
    >>> adata = AnnData(var=pd.DataFrame(index=["MYC"]))
    >>> add_genome(adata, pd.DataFrame({"symbol": ["MYC"], "chromosome": [8], "tss": [127735434]}))
    >>> adata.uns["scident_genome"].loc["MYC", "chromosome"]
    'chr8'
    """
    store_genome(adata, read_genome(genome))


def read_genome(genome: Table) -> pd.DataFrame:
    """Return, by symbol: ``gene_id``, ``chromosome``, ``start``, ``end``, ``tss`` and ``build``."""
    is_gtf = not isinstance(genome, pd.DataFrame) and re.search(r"(?i)\.g[tf]f3?(\.gz)?$", str(genome))
    genes = _of_gtf(Path(str(genome)).expanduser()) if is_gtf else _of_table(PlacedTable(genome))
    genes["gene_id"] = genes["gene_id"].mask(genes["gene_id"] == "", genes["symbol"])
    genes["symbol"] = genes["symbol"].mask(genes["symbol"] == "", genes["gene_id"])
    genes = genes[(genes["gene_id"] != "") & (genes["chromosome"] != "") & genes["start"].notna()]
    if genes.empty:
        raise ValueError(
            "genome gives no gene a name and a place. Pass a GTF file, or a table with the columns symbol or "
            "gene_id, chromosome and tss."
        )
    # A gene may have a row for each transcript, and copies on patches or on both sex chromosomes.
    genes = genes.assign(is_patch=~genes["chromosome"].str.fullmatch(r"chr\w{1,3}"))
    genes = genes.groupby(["is_patch", "chromosome", "gene_id"]).agg(
        {
            "symbol": "first",
            "start": "min",
            "end": "max",
            "tss": "median",
            "is_reverse": "any",
            "build": "first",
        }
    )
    genes["tss"] = genes["tss"].round().fillna(genes["end"].where(genes.pop("is_reverse"), genes["start"]))
    genes = genes.reset_index().drop_duplicates("gene_id")
    # A symbol that genes of several chromosomes bear places none of them.
    main = genes["chromosome"].where(~genes["is_patch"] & (genes["chromosome"] != "chrY"))
    is_unclear = genes["symbol"].duplicated() | (main.groupby(genes["symbol"]).transform("nunique") > 1)
    genes["symbol"] = genes["symbol"].mask(is_unclear, genes["gene_id"])
    genes = genes.drop_duplicates("symbol").set_index("symbol")
    return genes[["gene_id", "chromosome", "start", "end", "tss", "build"]]


def _of_table(table: PlacedTable) -> pd.DataFrame:
    genes = table.places(["gene_", ""])
    tss = table.positions(table.column(_TSS))
    strand = table.column(["strand"])
    genes = genes.mask(genes["start"].isna() & tss.notna(), genes.assign(start=tss, end=tss), axis=0)
    genes["chromosome"] = genes["chromosome"].mask(genes["chromosome"] == "", table.chromosomes())
    if ((genes["end"] > genes["start"] + 1) & tss.isna()).any() and strand.eq("").all():
        raise ValueError(
            f"{table.name} has a start and an end, but does not say at which a gene begins. Add the column "
            "strand, or tss."
        )
    names = {"gene_id": table.column(_IDS), "symbol": table.column(_SYMBOLS)}
    return genes.assign(**names, tss=tss, is_reverse=strand.isin(["-", "-1", "\u2212"]), build=table.build)


def _of_gtf(path: Path) -> pd.DataFrame:
    """Take the lines of genes or, in a file without any, those of transcripts or of exons."""
    options = {"sep": "\t", "names": _GTF_COLUMNS, "dtype": object, "quoting": 3, "encoding": "utf-8-sig"}
    kept: dict[str, list[pd.DataFrame]] = {"#": [], ".*gene": [], "transcript": [], "exon": []}
    try:
        for part in pd.read_csv(path, chunksize=_GTF_LINES, **options):
            kind = part["kind"].mask(part["chromosome"].str.startswith("#"), "#")
            for name, found in kept.items():
                rows = part[kind.str.fullmatch(name, na=False)]
                found += [rows] * bool(len(rows))
                if found and name != "#":
                    break
    except (EOFError, zlib.error, UnicodeDecodeError, pd.errors.ParserError) as error:
        raise ValueError(f"{path} is cut short, or is no GTF file ({error}). Copy it again.") from error
    header = [line for rows in kept.pop("#") for line in rows["chromosome"]]
    if not (found := next(filter(None, kept.values()), [])):
        raise ValueError(f"{path} has no line of a gene, a transcript or an exon. Is it a GTF file?")
    lines = pd.concat(found)

    def attribute(*names: str) -> pd.Series:
        values = [
            lines["attributes"].str.extract(rf'(?:^|; *){x}[ =]"?(?:gene[:-])?([^";]+)')[0] for x in names
        ]
        return pd.concat(values, axis=1).astype("string").bfill(axis=1).iloc[:, 0].fillna("").astype(object)

    return (
        lines[["start", "end"]]
        .astype(float)
        .assign(
            gene_id=attribute("gene_id", "ID"),
            symbol=attribute("gene_name", "Name", "gene"),
            chromosome=chromosomes(lines["chromosome"]),
            tss=np.nan,
            is_reverse=lines["strand"] == "-",
            build=build_in(header) or build_in([path.name]),
        )
    )


def store_genome(adata: AnnData, genome: pd.DataFrame) -> None:
    """Check a genome against the genes and the guides, and keep it with the cells."""
    var = adata.var[gene_mask(adata)]
    n_found = (genes_in(genome, var) >= 0).sum()
    if 2 * n_found < min(len(var), len(genome)):
        raise ValueError(
            f"genome has only {n_found:,} of the {len(var):,} genes of the counts. It names genes such as "
            f"{listing(genome.index[:3])}, and the counts {listing(var.index[:3])}. Use the annotation "
            "of this species, with symbols or with the identifiers that the counts have."
        )
    notes = checked_build(genome, adata.uns.get(LIBRARY))
    adata.uns[GENOME] = genome
    add_notes(adata, f"The genome places {n_found:,} of the {len(var):,} genes.", *notes)


def checked_build(genome: pd.DataFrame | None, library: pd.DataFrame | None) -> list[str]:
    """Refuse guides whose coordinates are not this genome's. Return a note on what was checked."""
    if genome is None or library is None or not len(guides := library[library["chromosome"] != ""]):
        return []
    require_known_chromosomes(genome, guides["chromosome"])
    fix = "Use a genome of the guides' build, or lift the guides over."
    builds = guides["build"].iloc[0], genome["build"].iloc[0]
    if all(builds) and builds[0] != builds[1]:
        raise ValueError(f"The guides' coordinates are in {builds[0]}, and genome is in {builds[1]}. {fix}")
    guides = guides.drop_duplicates("target").set_index("target")
    row = genes_in(genome, guides[[]].set_axis(guides.index.str.replace("(?i)_tss$", "", regex=True)))
    guides, genes = guides[row >= 0], genome.iloc[row[row >= 0]].set_axis(guides.index[row >= 0])
    gap = np.maximum(guides["start"] - genes["end"], genes["start"] - guides["end"])
    gap = gap.where(guides["chromosome"].astype(str) == genes["chromosome"].astype(str), np.inf)
    evidence = np.log(_IF_RIGHT / _IF_WRONG)[np.searchsorted(_GAPS, gap)].sum() / np.log(_ODDS)
    is_near = gap <= _GAPS[-1]
    if evidence < -1:
        name = is_near.idxmin()
        raise ValueError(
            f"The guides and genome seem to be of different builds: {(~is_near).sum():,} of {len(guides):,} "
            f"targeted genes lie far from their guides. {name} is at {_written(genes.loc[name])}, and its "
            f"guide at {_written(guides.loc[name])}. {fix} If the targets are enhancers, do not name them "
            "just as their genes."
        )
    if evidence > 1:
        return [f"The builds agree: {is_near.sum():,} of {len(guides):,} targets lie at their gene."]
    if all(builds):
        return [f"The guides and the genome are both in {builds[0]}."]
    return [
        "Whether the guides and the genome are of one build could not be checked, since few guides target a "
        "gene. Make sure of it: in another build, elements are paired with the wrong genes."
    ]


def _written(row: pd.Series) -> str:
    return f"{row['chromosome']}:{row['start']:,.0f}"
