"""Whether a perturbation makes its cells rarer."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from scident import _effects
from scident._arguments import listing, require_rate
from scident._keys import DEPLETED, ENRICHED, NO_CHANGE, OK
from scident._labels import looks_like_control
from scident._screen import Layout, dense, library_of, membership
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
    tables = []
    if layout.times is not None and with_times:
        labels = layout.times.labels
        cells = dense(membership(labels.codes, len(labels.categories)) @ layout.guide_assignment).T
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
            tables.append(_tested(start, guides["target"], cells, np.ones(len(times)), weight, unit, fdr))
            guides["n_cells"] = cells[:, -1]
    library = library_of(adata, layout)
    if library is not None and library["amount"].count():
        guides = _with_amounts(guides, library.dropna(subset="amount"), layout)
        are_reads = (guides["amount"] % 1 == 0).all()
        step = np.array([1 if are_reads else _EXACT * guides["amount"].mean(), 1])
        counts = guides[["amount", "n_cells"]].to_numpy(float)
        tables.insert(0, _tested(_LIBRARY, guides["target"], counts, step, np.array([-1.0, 1]), "guide", fdr))
    return pd.concat(tables).sort_values("pvalue", kind="stable", ignore_index=True) if tables else None


def _with_amounts(guides: pd.DataFrame, library: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Return the library's guides with their ``n_cells`` or, if the cells name no guides, its targets."""
    is_control = library["target"].isin(layout.design.control) | (
        library["target"].map(looks_like_control) & ~library["target"].isin(layout.targets)
    )
    library = library.assign(target=library["target"].mask(is_control))[
        ~library["target"].isin(["", "Ignore"])
    ]
    key = "guide" if library["guide"].isin(guides["guide"]).any() else "target"
    if key == "target":
        library = library.groupby("target", dropna=False, as_index=False)["amount"].sum()
    n_cells = guides.groupby(key, dropna=False)["n_cells"].sum()
    table = library.assign(n_cells=n_cells.reindex(library[key], fill_value=0).to_numpy())
    table = table[table["amount"] > 0]
    if not table["n_cells"][table["target"].isna()].any():
        raise ValueError(
            "The table of guides gives no control of the cells an amount in the library, and fitness is "
            "measured against the controls. Add their rows."
        )
    # A whole sub-library that was never used would pass for lethal.
    is_absent = table.groupby("target")["n_cells"].transform("sum") == 0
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
        "n_cells": own[:, -1].astype(int),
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
