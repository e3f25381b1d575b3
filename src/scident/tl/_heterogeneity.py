"""In which cells each perturbation acts, where no annotation says what the cells are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._effects import (
    MIN_CELLS,
    MIN_REPLICATES,
    Encoder,
    Engine,
    Region,
    background_genes,
    find_region,
    strengths,
)
from scident._gene_names import gene_positions
from scident._keys import ELSEWHERE, FEW_CELLS, FEW_REPLICATES, IN_SOME_CELLS, NO_DIFFERENCE, OK, THERE
from scident._labels import Labels, as_list
from scident._screen import Reader, Screen, dense, membership
from scident._stats._hypothesis import Hypothesis
from scident._workers import each

from ._gene_table import GeneTable
from ._hit_rows import with_status
from ._inputs import DesignOrModel, engine_of, given_design, is_model

_MARKERS = 20
_NAMED_MARKERS = 5
# A marker is so many standard errors higher among the responding cells, and has at least this log2 ratio.
_CLEAR = 4
_MIN_RATIO = 0.25
_REGION = {"share_responding": float, "strength": float, "strength_elsewhere": float, "markers": object}
_GENES = ["perturbation", "group", "gene", "log2_fold_change", "standard_error", "pvalue", "qvalue"]


@dataclass(frozen=True)
class Heterogeneity:
    """Where on the background each target acts. All but ``targets`` hold only the targets that were called.

    The *responding* cells are those, perturbed or not, in the region where the response is larger. The
    *other* cells may respond too.

    Attributes
    ----------
    targets
        One row per perturbation, indexed by label, the most significant first.

        ``pvalue``, ``qvalue``
            Of the test that its fold changes are the same in all cells. The second is adjusted over the
            tested targets.
        ``share_responding``, ``markers``
            The share of its cells in the region, and the genes that best mark the control cells there.
        ``strength``, ``strength_elsewhere``
            The root mean square log2 fold change of its responding genes, in the region and outside it.
        ``n_cells``, ``unit``, ``status``
            The cells that were used, of which there are at most 6,000. The status is ``depends on the cell``,
            ``no difference found``, ``few cells`` (under 40), ``few replicates`` (under 3) or ``not
            estimable``.
    cells
        A row for each ``perturbation`` and each ``cell`` that it was tested with, controls included: its
        ``group``, and the ``response`` that its background predicts, on the scale of ``strength``. The index
        is the cell's position in ``adata``.
    markers
        For each ``perturbation``, up to 20 markers: the ``gene``, and its ``log2_ratio`` between the control
        cells in the region and those outside.
    genes
        The table of :func:`genes` in each ``group``, ``responding`` and ``other``. The q-values are adjusted
        within each target and group.
    """

    targets: pd.DataFrame
    cells: pd.DataFrame
    markers: pd.DataFrame
    genes: pd.DataFrame


def heterogeneity(
    adata: AnnData, model: DesignOrModel, *, perturbations: Labels | None = None, fdr: float = 0.05
) -> Heterogeneity:
    """Find the perturbations that act in some cells more than in others, with no annotation of the cells.

    Each cell's place in the background is read from the genes that did not respond. Some cells propose a
    region in which the response differs, and the cells that had no say test it, with the design's own unit.
    If you have the cell types, ``groupby`` of :func:`hits` asks the same of those.

    Parameters
    ----------
    adata
        The cells.
    model
        A trained model, whose background is used beside the principal components. With a
        :class:`scident.Design`, only those are.
    perturbations
        The targets to test; by default all. Each takes about a second.
    fdr
        The false discovery rate at which a response is said to depend on the cell.
    """
    require_rate(fdr=fdr)
    given_design(model).require_counts("tl.heterogeneity")
    engine = engine_of(adata, model)
    # A change in the mix of cell types would otherwise pass for a response in their markers.
    engine = engine.beside() or engine
    screen = engine.settled
    table = engine.table.assign(status=_statuses(engine))
    if perturbations is not None:
        reader = Reader(engine.design, table.index)
        table = table[table.index.isin([reader.label("perturbations", x) for x in as_list(perturbations)])]
    tested = table.index[table["status"] == OK]
    regions: dict[str, Region] = {}
    genes = background_genes(screen)
    if len(tested):
        encoder = _encoder(adata, model, screen)
        _ = engine.genes, engine.local_genes
        found = each(lambda x: find_region(adata, engine, x, genes, encoder), tested, "Regions", here=True)
        regions = dict(zip(tested, found, strict=True))
    rows = [(x.pvalue, x.treated.sum(), x.unit) for x in regions.values()]
    tests = pd.DataFrame(rows, tested, ["pvalue", "n_cells", "unit"]).reindex(table.index)
    tests = tests.astype({"pvalue": float}).assign(
        n_cells=tests["n_cells"].astype(float).fillna(table["n_cells"]).astype(int),
        status=table["status"].mask(table.index.isin(tested) & tests["pvalue"].isna(), FEW_CELLS),
    )
    tests = with_status(tests, fdr, IN_SOME_CELLS, NO_DIFFERENCE).sort_values("pvalue", kind="stable")

    called = tests.index[tests["status"] == IN_SOME_CELLS]
    parts = [_described(adata, engine, name, regions[name], genes) for name in called]
    facts = pd.DataFrame([part[0] for part in parts], called, [*_REGION]).astype(_REGION)
    columns = ["perturbation", "cell", "group", "response"], ["perturbation", "gene", "log2_ratio"], _GENES
    tables = [
        pd.concat([part[k] for part in parts], ignore_index=k > 1) if parts else pd.DataFrame(columns=names)
        for k, names in enumerate(columns, 1)
    ]
    return Heterogeneity(
        tests[["pvalue", "qvalue"]].join([facts, tests[["n_cells", "unit", "status"]]]), *tables
    )


def _statuses(engine: Engine) -> pd.Series:
    screen = engine.screen
    status = engine.table["status"]
    if screen.replicates is not None:
        n_replicates = (screen.assignment.T @ screen.replicates.cells).getnnz(axis=1)
        status = status.mask((status == OK) & (n_replicates < MIN_REPLICATES), FEW_REPLICATES)
    return status.mask((status == OK) & (engine.table["n_matched"] < MIN_CELLS), FEW_CELLS)


def _encoder(adata: AnnData, model: Any, screen: Screen) -> Encoder | None:
    if not is_model(model):
        return None
    model._outcome()
    columns = gene_positions(screen.var.index, model.design.genes, "adata lacks genes of the model")
    return Encoder(columns, model._reading(adata).background)


def _described(
    adata: AnnData, engine: Engine, target: str, region: Region, genes: np.ndarray
) -> tuple[list[Any], pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Test the genes on both sides. The side with the larger response is the responding one."""
    screen = engine.settled
    sides = [region.inside, ~region.inside]
    engines = [engine.of_cells(adata, region.cells[side], [target]) for side in sides]
    local = engine.local_genes[screen.targets.get_loc(target)].indices
    # All cells together may show genes that neither side does alone.
    sizes = strengths([*engines, engine], target, local)[:2] / np.log(2)
    sizes = sizes if sizes.any() else sizes * np.nan
    order = np.argsort(-np.nan_to_num(sizes), kind="stable")
    inside = sides[order[0]]
    heights = [region.height[side].mean() for side in sides]
    response = sizes[1] + (sizes[0] - sizes[1]) * (region.height - heights[1]) / (heights[0] - heights[1])
    cells = {
        "perturbation": target,
        "cell": adata.obs_names[screen.rows[region.cells]],
        "group": np.where(inside, THERE, ELSEWHERE),
        "response": response.clip(0),
    }
    markers = _markers(screen, genes, region.cells[~region.treated], inside[~region.treated])
    markers.insert(0, "perturbation", target)
    tables = []
    for name, own in zip((THERE, ELSEWHERE), (engines[k] for k in order), strict=True):
        if own is not None and own.tested.any():
            rows = GeneTable(own, own.measured & own.tested[:, None], Hypothesis()).whole()
            rows = rows.drop(columns=["qvalue_screen", "qvalue_two_guides"], errors="ignore")
            rows.insert(1, "group", name)
            tables.append(rows.astype(dict.fromkeys(rows.select_dtypes("category"), object)))
    facts = [
        inside[region.treated].mean(),
        *sizes[order],
        ", ".join(markers["gene"][:_NAMED_MARKERS]) or None,
    ]
    return (
        facts,
        pd.DataFrame(cells, screen.rows[region.cells]),
        markers,
        pd.concat(tables) if tables else pd.DataFrame(columns=_GENES),
    )


def _markers(screen: Screen, genes: np.ndarray, controls: np.ndarray, inside: np.ndarray) -> pd.DataFrame:
    """Rank the genes by Welch's t of their log expression, in the controls inside against those outside."""
    values = screen.expression(genes).read(controls)
    member = membership(inside * 1, 2)
    n_cells = np.maximum(member.getnnz(axis=1), 1)[:, None]
    mean, square, level = (dense(member @ x) / n_cells for x in (values, values.power(2), values.expm1()))
    score = (mean[1] - mean[0]) / np.sqrt((np.maximum(square - mean**2, 1e-6) / n_cells).sum(axis=0))
    ratio = np.diff(np.log2(level + 1 / n_cells.min()), axis=0)[0]
    best = np.argsort(-score, kind="stable")
    best = best[(score[best] > _CLEAR) & (ratio[best] > _MIN_RATIO)][:_MARKERS]
    return pd.DataFrame({"gene": screen.genes[genes[best]], "log2_ratio": ratio[best]})
