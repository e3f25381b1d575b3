"""What each target aims at: its own gene, its place on the genome, and the genes around that."""

from __future__ import annotations

import re
from functools import cached_property

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._arguments import listing, require_positive
from scident._features import find_genes, gene_symbols, genes_in
from scident._guide_names import named_targets
from scident._keys import ELEMENT, GENOME, LIBRARY, NEIGHBOUR, OWN_GENE, TARGET_IDS
from scident._places import places_in, require_known_chromosomes

from ._indicators import membership
from ._layout import Layout

# A gene is near a target if it starts within so many bases of the target's middle, as in sceptre.
CIS_DISTANCE = 500_000
_PROMOTER = 2000


class Aims:
    """Facts about the single targets, or ``parts``, of a screen, which its groups and shuffles share.

    Attributes
    ----------
    genome
        That of :func:`scident.io.add_genome`, or ``None``.
    """

    def __init__(self, adata: AnnData, layout: Layout, var: pd.DataFrame):
        self._var = var
        self._design = layout.design
        self.parts = pd.Index(sorted(set().union(*map(layout.design.parts, layout.targets))), dtype=object)
        # Guides may be induced at several doses.
        drugs = layout.design.doses(self.parts if layout.design.guide_key else ())["drug"]
        self._names = [*map(drugs.get, self.parts, self.parts)]
        listed = zip(adata.uns.get("guide_targets", ()), adata.uns.get(TARGET_IDS, ()), strict=False)
        self._ids = {target: str(gene) for target, gene in listed if gene}
        self.genome = _as_text(adata.uns.get(GENOME))
        self._library = library_of(adata, layout)

    def _genes_of(self, var: pd.DataFrame, as_listed: bool = True) -> np.ndarray:
        """Find the gene that the table of guides lists for each part or, failing that, that it names."""
        names = [re.sub("(?i)_tss$", "", part) for part in self._names]
        listed, named = np.split(find_genes(var, [*(self._ids.get(x, "") for x in self.parts), *names]), 2)
        gene = np.where((listed >= 0) & as_listed, listed, named)
        if (gene < 0).all():  # the labels may be the guides' own names
            return find_genes(var, named_targets(names, set(gene_symbols(var))))
        return gene

    @cached_property
    def own_gene(self) -> np.ndarray:
        """Each part's position among the measured genes, or -1."""
        return self._genes_of(self._var)

    @cached_property
    def genes(self) -> pd.DataFrame:
        """The ``chromosome`` and ``tss`` of each measured gene that has them, by its position."""
        if self.genome is None:
            raise ValueError("The genes have no places. Give them with --genome, or scident.io.add_genome.")
        row = genes_in(self.genome, self._var)
        return self.genome[["chromosome", "tss"]].iloc[row].reset_index(drop=True)[row >= 0]

    @cached_property
    def places(self) -> pd.DataFrame:
        """The ``chromosome`` and ``position`` of each part that has them, and whether it ``is_gene``."""
        own = self.genes.reindex(self.own_gene).set_axis(self.parts)
        assert self.genome is not None
        row = self._genes_of(self.genome)
        named = self.genome[["chromosome", "tss"]].iloc[row].set_axis(self.parts)[row >= 0]
        genes = pd.concat([own.dropna(), named]).rename(columns={"tss": "position"})
        spans = [places_in(self.parts.to_series())]
        if self._library is not None:
            spans.insert(0, self._library.set_index("target"))
        found = pd.concat([x for x in [*map(_middles, spans), genes] if len(x)] or [genes])
        found = found[~found.index.duplicated() & found.index.isin(self.parts)]
        # An enhancer may be listed with the gene that it is thought to regulate.
        span = self.genome.iloc[row].set_axis(self.parts)[row >= 0].reindex(found.index)
        is_inside = found["position"].between(span["start"] - _PROMOTER, span["end"] + _PROMOTER)
        is_named = (self._genes_of(self.genome, False) >= 0) | (self._genes_of(self._var, False) >= 0)
        return found.assign(is_gene=is_inside | found.index.isin(self.parts[is_named])).sort_index()

    def near(self, distance: float) -> pd.DataFrame:
        """Return each ``part`` and ``gene``, by their positions, that lie within this ``distance``."""
        rows = [np.zeros((3, 0), int)]
        by_chromosome = dict(iter(self.genes.sort_values("tss", kind="stable").groupby("chromosome")["tss"]))
        for part, (chromosome, position, _) in self.places.iterrows():
            if (tss := by_chromosome.get(chromosome)) is not None:
                tss = tss.iloc[
                    tss.searchsorted(position - distance) : tss.searchsorted(position + distance, "right")
                ]
                rows.append(
                    np.array([np.full(len(tss), self.parts.get_loc(part)), tss.index, tss - position], int)
                )
        return pd.DataFrame(np.hstack(rows).T, columns=["part", "gene", "distance"])

    @cached_property
    def _neighbours(self) -> pd.DataFrame:
        if self.genome is None:
            return pd.DataFrame({"part": [], "gene": []}, dtype=int)
        pairs = self.near(CIS_DISTANCE)
        of_gene = self.parts[pairs["part"]].isin(self.places.index[self.places["is_gene"]])
        return pairs[of_gene & (pairs["gene"] != self.own_gene[pairs["part"]])]

    def carried(self, targets: pd.Index) -> sparse.csr_matrix:
        """Return these targets by the parts that they hold."""
        pairs = [(k, part) for k, label in enumerate(targets) for part in self._design.parts(label)]
        target = membership(np.array([k for k, _ in pairs], int), len(targets))
        return target @ membership(self.parts.get_indexer([x for _, x in pairs]), len(self.parts)).T

    def own_genes(self, targets: pd.Index) -> sparse.csr_matrix:
        """Return these targets by the genes that they aim at."""
        return (self.carried(targets) @ membership(self.own_gene, len(self._var)).T).sign().tocsr()

    def neighbours(self, targets: pd.Index) -> sparse.csr_matrix:
        """Return the same for the other genes near a targeted gene. Those near an enhancer are its aim."""
        part, gene = self._neighbours["part"].to_numpy(), self._neighbours["gene"].to_numpy()
        near = self.carried(targets) @ membership(part, len(self.parts)) @ membership(gene, len(self._var)).T
        return sparse.csr_matrix(near.sign() > self.own_genes(targets), dtype=float)


def library_of(adata: AnnData, layout: Layout) -> pd.DataFrame | None:
    """Return the table of :func:`scident.io.add_library`, with the targets that the cells give its guides."""
    if (library := _as_text(adata.uns.get(LIBRARY))) is None:
        return None
    labels = dict(zip(layout.guides["guide"], layout.guides["perturbation"], strict=True))
    given = pd.Series([*map(labels.get, library["guide"])], library.index, object)
    # A guide that is in no cell has the label of its siblings.
    given = given.where(given.notna(), given.groupby(library["target"].replace("", None)).transform("first"))
    return library.assign(target=given.where(given.notna(), library["target"]))


def _as_text(table: pd.DataFrame | None) -> pd.DataFrame | None:
    """An h5ad file turns text into categories."""
    return (
        None if table is None else table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), object))
    )


def _middles(spans: pd.DataFrame) -> pd.DataFrame:
    """Return the middle of each target's guides, on the chromosome that has most of them."""
    spans = spans[spans["chromosome"] != ""].rename_axis("part")
    found = spans.groupby(["part", "chromosome"]).agg(
        n=("end", "size"), start=("start", "min"), end=("end", "max")
    )
    found = found.sort_values("n", ascending=False, kind="stable").reset_index("chromosome")
    return found.assign(position=(found["start"] + found["end"]) // 2)[["chromosome", "position"]]


def cis_table(aims: Aims, targets: pd.Index, distance: int) -> pd.DataFrame:
    """Return the table of :func:`scident.pp.cis_pairs`, with the genes' positions in place of their names."""
    require_positive(distance=distance)
    pairs = aims.near(distance)
    if not len(aims.places):
        raise ValueError(
            f"No target has a place on the genome: none of {listing(aims.parts, 3)} names a gene of it. Give "
            "the guides' coordinates, in a table for --guides or scident.io.add_library."
        )
    assert aims.genome is not None
    require_known_chromosomes(aims.genome, aims.places["chromosome"])
    places = aims.places.loc[aims.parts[pairs["part"]]].set_axis(pairs.index)
    is_gene = places.pop("is_gene")
    cases = [is_gene & (pairs["gene"] == aims.own_gene[pairs["part"]]), is_gene]
    pairs = pairs.join(places).assign(kind=np.select(cases, range(2), 2))
    target, part = aims.carried(targets).nonzero()
    table = pd.DataFrame({"perturbation": targets[target], "part": part}).merge(pairs)
    table = table.sort_values("kind", kind="stable").drop_duplicates(["perturbation", "gene"]).sort_index()
    table["kind"] = np.array([OWN_GENE, NEIGHBOUR, ELEMENT], object)[table["kind"]]
    columns = ["perturbation", "gene", "kind", "chromosome", "position", "distance"]
    return table[columns].astype({"position": int}).reset_index(drop=True)
