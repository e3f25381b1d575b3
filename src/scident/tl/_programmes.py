"""What the salient axes mean in genes, and which targets share them."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.cluster import hierarchy

from scident._arguments import require_positive, require_whole
from scident._effects import Engine
from scident._features import symbol_column
from scident._files import new_file
from scident._keys import BLOCKS, axis_names
from scident._screen import Screen

from ._hits import chosen_hits
from ._inputs import design_of

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

_SAMPLE_CELLS = 2000
# A gene is listed only if its score is this share of its programme's best, or more.
_MIN_SCORE = 0.2
# A hit is clustered only if its squared shift is this many times the noise, which fixes its direction to 20
# degrees.
_MIN_SIGNAL = 10
# This share of the mean variance is added to each gene's, so that rare genes do not lead every list.
_VARIANCE_FLOOR = 0.05


@dataclass(frozen=True)
class Programmes:
    """The salient axes, read as gene programmes.

    Attributes
    ----------
    genes
        For each ``programme`` and ``gene``, the strongest first: the ``log2_fold_change`` for one step along
        the axis; the ``score``, which is that step in the gene's standard deviations; and the ``list`` that
        the gene is in, ``up``, ``down`` or none.
    targets
        Targets by programmes: the mean shift from matched controls, or NaN if there are none.
    clusters
        For each hit whose direction is clear, a number from 1, for the largest cluster. Similar targets are
        next to each other.
    """

    genes: pd.DataFrame
    targets: pd.DataFrame
    clusters: pd.Series

    def gene_sets(self, *, symbols: bool = False) -> dict[str, list[str]]:
        """Return the lists, with names such as ``salient_1_up``.

        Genes are named as in ``var_names``, which suits ``sc.tl.score_genes``, or by their ``symbols``.
        """
        column = "gene" if symbols or "gene_id" not in self.genes else "gene_id"
        groups = self.genes.groupby(["programme", "list"], sort=False, observed=True)[column]
        return {f"{programme}_{side}": names.tolist() for (programme, side), names in groups}

    def write_gmt(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the lists in the GMT format of enrichment tools."""
        rows = ([name, "scident", *genes] for name, genes in self.gene_sets(symbols=True).items())
        text = "".join("\t".join(" ".join(field.split()) for field in row) + "\n" for row in rows)
        with new_file(path, overwrite) as file:
            file.write_text(text, encoding="utf-8")


def programmes(
    adata: AnnData,
    model: MOCOcVAE,
    *,
    hits: pd.DataFrame | None = None,
    n_genes: int = 50,
    max_distance: float = 0.3,
    key_added: str | None = "scident_programmes",
) -> Programmes:
    """Decode each salient axis into genes, place the targets on the axes, and cluster the hits.

    The axes are the active ones on which the prior has means. Under the standard prior all active axes are
    used, and they change with the seed. With no salient signal there are no programmes.

    Parameters
    ----------
    adata, model
        The cells, and their trained model.
    hits
        The table of :func:`hits`, if you have it already.
    n_genes
        The most genes in a list.
    max_distance
        Clusters are joined while their mean cosine distance is under this.
    key_added
        Where in ``adata.varm`` to put the scores, as genes by programmes. ``None`` writes nothing.
    """
    design_of(model).require_counts("tl.programmes")
    require_whole(1, n_genes=n_genes)
    require_positive(max_distance=max_distance)
    engine = Engine(Screen(adata, design_of(model)))
    screen = engine.screen
    axes = model.identifiability().axes
    placed = axes["slope"].notna()
    used = np.flatnonzero(axes["active"] & (placed if placed.any() else bool(model.report().n_active_axes)))
    names = pd.Index(axis_names(len(axes)), name="programme")[used]
    rows, back = np.unique(screen.rows, return_inverse=True)  # a file is quick to read in order
    background, salient = (
        np.asarray(model.get_latent_representation(adata, rows, representation_kind=block))[back]
        for block in BLOCKS
    )
    targets = pd.DataFrame(screen.shifts(salient[:, used]), screen.targets, names)

    # Take each axis out of real cells, and regress the change on how much was taken out.
    cells = np.flatnonzero(~screen.control)[:_SAMPLE_CELLS]
    decode, z, s = model.get_decoder(adata, screen.rows), background[cells], salient[cells]
    whole, slopes = decode(z, s, cells), np.zeros((2, len(used), len(model.design.genes)))
    for row, axis in enumerate(used):
        without = decode(z, s * (np.arange(len(axes)) != axis), cells)
        changes = np.log2((whole + 1e-12) / (without + 1e-12)), np.log1p(whole) - np.log1p(without)
        slopes[:, row] = [s[:, axis] @ change / (s[:, axis] @ s[:, axis]) for change in changes]
    variance = model.design.read(adata, screen.rows).gene_moments(screen.rows)[2]
    scores = slopes[1] / np.sqrt(variance + _VARIANCE_FLOOR * variance.mean())
    if key_added is not None:
        table = pd.DataFrame(scores.T, model.design.genes, names.tolist())
        adata.varm = {**adata.varm, key_added: table.reindex(adata.var_names)}

    noise = screen.match_targets(screen.terms()).noise(
        np.full(len(salient), salient[screen.reference][:, used].var(axis=0).sum())
    )
    clear = np.square(targets).sum(axis=1) > _MIN_SIGNAL * noise
    found = targets[clear & targets.index.isin(chosen_hits(adata, engine, hits))]
    index = pd.MultiIndex.from_product([names, model.design.genes], names=["programme", "gene"])
    genes = pd.DataFrame({"log2_fold_change": slopes[0].ravel(), "score": scores.ravel()}, index)
    order = np.argsort(-np.abs(scores), axis=1) + scores.shape[1] * np.arange(len(used))[:, None]
    genes = genes.iloc[order.ravel()].reset_index()
    if symbol_column(screen.var) is not None:
        genes.insert(2, "gene_id", genes["gene"])
        genes["gene"] = genes["gene"].map(dict(zip(screen.var.index, screen.genes, strict=True)))
    return Programmes(_with_lists(genes, n_genes), targets, _clusters(found, max_distance))


def _with_lists(genes: pd.DataFrame, n_genes: int) -> pd.DataFrame:
    side, strength = pd.Series(np.where(genes["score"] > 0, "up", "down")), genes["score"].abs()
    strong = strength >= _MIN_SCORE * strength.groupby(genes["programme"]).transform("max")
    return genes.assign(list=side.where(strong & (genes.groupby(["programme", side]).cumcount() < n_genes)))


def _clusters(shifts: pd.DataFrame, max_distance: float) -> pd.Series:
    if len(shifts) < 2:
        return pd.Series(1, shifts.index, int, "cluster")
    tree = hierarchy.linkage(shifts, "average", "cosine")
    tree[:, 2] = tree[:, 2].clip(0)  # rounding can put parallel shifts under zero
    found = pd.Series(hierarchy.fcluster(tree, max_distance, "distance"), shifts.index, name="cluster")
    by_size = found.value_counts().rank(method="first", ascending=False).astype(int)
    return found.map(by_size).iloc[hierarchy.leaves_list(tree)].sort_values(kind="stable")
