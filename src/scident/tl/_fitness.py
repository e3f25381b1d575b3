"""Whether a perturbation makes its cells rarer."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident import _effects
from scident._arguments import listing, require_rate
from scident._keys import DEPLETED, ENRICHED, NO_CHANGE, OK
from scident._labels import looks_like_control
from scident._screen import Layout, dense, library_of, membership, one_hot
from scident._selection import Cells

from ._hit_rows import with_status
from ._inputs import DesignOrModel, layout_of

_LIBRARY = "library"
# A share that is no count of reads is taken as this exact, relative to the mean share.
_EXACT = 1e-4
# Even an essential gene leaves some cells. So only this share of a library may lack the many that it expects.
_MAX_MISSED = 0.25
_MISSED_CELLS = 10


def fitness(
    adata: AnnData, model: DesignOrModel, *, fdr: float = 0.05, indices: Cells = None
) -> pd.DataFrame:
    """Test whether each target's cells are rarer, or more common, than they started out, in a pooled screen.

    A target that cells need to live or to divide leaves few cells, or none. The start is the guides' share of
    the library, from :func:`scident.io.add_library`, or the first time of the design's ``time_key``. Cells
    are counted relative to the controls, and a change must exceed the differences between control guides.
    Without three of those, it must exceed the differences between typical guides. No count of a gene is read.
    The arguments are those of :func:`hits`.

    Returns
    -------
    A row for each ``perturbation`` and each start that it is tested ``against``, the most significant first.
    Guides of the library that are in no cell count too.

    ``n_guides``, ``n_cells``, ``n_expected``
        The cells that it has, and would have if it did as the controls do. With times, at the last one.
    ``log2_fold_change``, ``standard_error``
        Of its number of cells. Against a time, it is the change from the first to the last time, on a line
        through all of them.
    ``pvalue``, ``qvalue``, ``unit``, ``status``
        The status is ``depleted``, ``enriched`` or ``no change found``. The unit is the ``guide``. But if the
        design names neither guides nor replicates, times are compared by the ``cell``, as genes then are.
    """
    require_rate(fdr=fdr)
    layout = layout_of(adata, model, indices)
    if (table := fitness_table(adata, layout, fdr)) is None:
        raise ValueError(
            "Fitness needs to know how common each guide was at the start. Give the table of guides a column "
            "library_reads, or name a time_key with several times, each of which has controls."
        )
    return table


def fitness_table(adata: AnnData, layout: Layout, fdr: float, with_times: bool = True) -> pd.DataFrame | None:
    """Return the table of :func:`fitness`, or ``None`` if no start is known."""
    guides = layout.guides.assign(target=layout.guides["perturbation"].mask(layout.guides["is_control"]))
    # At low MOI, a control cell with a second guide is kept more often than a target's. So neither counts.
    is_counted = (layout.guide_assignment.getnnz(axis=1) == 1) | (layout.moi == "high")
    carried = layout.guide_assignment.multiply(is_counted[:, None]).tocsr()
    guides["n_cells"] = np.ravel(carried.sum(axis=0))
    tables = []
    if layout.times is not None and with_times:
        labels = layout.times.labels
        by_time = membership(labels.codes, len(labels.categories))
        cells = dense(by_time @ carried).T
        is_control = guides["is_control"].to_numpy()
        used = cells[is_control].any(axis=0) & cells[~is_control].any(axis=0)
        cells, times, names = cells[:, used], layout.times.values[used], labels.categories[used]
        if len(times) > 1:
            centred = times - np.average(times, weights=cells.sum(axis=0))
            weight = cells.sum(axis=0) * centred
            weight *= np.ptp(times) / (weight @ centred)
            design = layout.design
            start = f"{design.time_key} {names[0]}" if names[0].replace(".", "").isdigit() else names[0]
            unit = "cell" if design.guide_key is None and layout.replicates is None else "guide"
            evened = _evened(layout, by_time[used])
            step = np.ravel(evened.power(2).sum(axis=1) / evened.sum(axis=1))
            table = _tested(start, guides["target"], dense(evened @ carried).T, step, weight, unit, fdr)
            guides["n_cells"] = cells[:, -1]
            n_cells = guides.groupby("target")["n_cells"].sum()[table["perturbation"]].to_numpy(int)
            scale = np.divide(n_cells, table["n_cells"], out=np.ones(len(table)), where=table["n_cells"] > 0)
            tables.append(table.assign(n_cells=n_cells, n_expected=table["n_expected"] * scale))
    library = library_of(adata, layout)
    if library is not None and library["amount"].count():
        guides = _with_amounts(guides, library, layout)
        are_reads = (guides["amount"] % 1 == 0).all()
        step = np.array([1 if are_reads else _EXACT * guides["amount"].mean(), 1])
        counts = guides[["amount", "n_cells"]].to_numpy(float)
        table = _tested(_LIBRARY, guides["target"], counts, step, np.array([-1.0, 1]), "guide", fdr)
        tables.insert(0, table.astype({"n_cells": int}))
    return pd.concat(tables).sort_values("pvalue", kind="stable", ignore_index=True) if tables else None


def _evened(layout: Layout, by_time: sparse.csr_matrix) -> sparse.csr_matrix:
    """Weight times by cells, so that a batch or a donor that has all times has one share of each.

    Batches may hold different parts of the library.
    """
    batch = layout.revised(without=layout.design.time_key).stratum
    sizes = dense(by_time @ one_hot(batch, batch.max() + 1))
    is_crossed = sizes.all(axis=0)
    even = np.outer(sizes @ is_crossed, sizes.sum(axis=0)) / max(sizes[:, is_crossed].sum(), 1)
    return sparse.csr_matrix(by_time.multiply(np.where(is_crossed, even / np.maximum(sizes, 1), 1)[:, batch]))


def _with_amounts(guides: pd.DataFrame, library: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Return the library's guides with their ``n_cells``. A target whose guides it names otherwise is one."""
    is_control = library["target"].isin(layout.design.control) | (
        library["target"].map(looks_like_control) & ~library["target"].isin(layout.targets)
    )
    library = library.assign(target=library["target"].mask(is_control))[
        ~library["target"].isin(["", "Ignore"])
    ]
    unlisted = guides[~guides["guide"].isin(library["guide"]) & (guides["n_cells"] > 0)]
    is_whole = library["target"].isin(unlisted["target"].dropna())
    is_whole |= library["target"].isna() & (
        not guides["guide"][guides["is_control"]].isin(library["guide"]).any()
    )
    is_whole |= library["guide"] == ""
    by_guide, by_target = (guides.groupby(key, dropna=False)["n_cells"].sum() for key in ("guide", "target"))
    single = library[~is_whole].assign(n_cells=lambda x: x["guide"].map(by_guide).fillna(0))
    # A control guide that is in no cell may be one of those that the table lacks.
    single = single[single["target"].notna() | (single["n_cells"] > 0) | (not unlisted["is_control"].any())]
    whole = library[is_whole].groupby("target", dropna=False)["amount"].agg(lambda x: x.sum(skipna=False))
    whole = whole.to_frame().assign(n_cells=by_target.reindex(whole.index, fill_value=0)).reset_index()
    table = (
        pd.concat([x for x in (single, whole) if len(x)] or [single])
        .dropna(subset="amount")
        .query("amount > 0")
    )
    table = table.reset_index(drop=True)
    if not table["n_cells"][table["target"].isna()].any():
        raise ValueError(
            "Fitness is measured against the controls, and no control of the cells has an amount in the "
            "table of guides. Add their rows. At high MOI, name the cells' guides as guide_key too."
        )
    absent = table["target"][table.groupby("target")["n_cells"].transform("sum") == 0].unique()
    lacking = layout.targets.difference(library["target"].dropna())
    if len(absent) and (lacking := [name for name in lacking if len(layout.design.parts(name)) == 1]):
        raise ValueError(
            f"The cells have the targets {listing(lacking, 3)}, which the table of guides lacks, and it has "
            f"{listing(absent, 3)}, which no cell has. Spell them alike in both, or add the missing rows."
        )
    # A whole sub-library that was never used would pass for lethal.
    is_absent = table["target"].isin(absent)
    typical = table["n_cells"].sum() / table["amount"][~is_absent].sum()
    is_missed = is_absent & (table.groupby("target")["amount"].transform("sum") * typical > _MISSED_CELLS)
    if table["amount"][is_missed].sum() > _MAX_MISSED * table["amount"].sum():
        raise ValueError(
            f"Much of the library is in no cell, such as {listing(table['target'][is_missed].unique(), 3)}. "
            "Keep only the guides of this screen in the table, spelled as the cells have them."
        )
    return table


def _tested(
    against: str,
    targets: pd.Series,
    counts: np.ndarray,
    step: np.ndarray,
    weight: np.ndarray,
    unit: str,
    fdr: float,
) -> pd.DataFrame:
    """Test guides by samples, of which the first is the start. A control guide has no target."""
    codes, names = pd.factorize(targets)
    found = _effects.fitness(counts, step, weight, codes, between_guides=unit == "guide")
    own = membership(codes, len(names)) @ counts
    controls = counts[codes < 0].sum(axis=0)
    columns = {
        "perturbation": names,
        "against": against,
        "n_guides": np.bincount(codes[codes >= 0], minlength=len(names)),
        "n_cells": own[:, -1],
        "n_expected": own[:, 0] * controls[-1] / controls[0],
        "log2_fold_change": found["change"] / np.log(2),
        "standard_error": found["error"] / np.log(2),
        "pvalue": found["pvalue"],
        "unit": unit,
        "status": OK,
    }
    table = with_status(pd.DataFrame(columns), fdr, DEPLETED, NO_CHANGE)
    has_risen = (table["status"] == DEPLETED) & (table["log2_fold_change"] > 0)
    return table.assign(status=table["status"].mask(has_risen, ENRICHED))
