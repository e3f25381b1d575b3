"""Which genes each perturbation moved."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from scident._effects import Units, gene_tests
from scident._gene_names import listed_genes
from scident._keys import OK
from scident._labels import clean_labels, obs_column
from scident._screen import Design, Screen
from scident._selection import Cells

from ._inputs import DesignOrModel, screen_of

# scanpy's slot has a field for each group, and an h5ad file has 64 kB for the fields' names and types.
_SLOT_BYTES = 60_000
_FIELD_BYTES = 80
_SLOT_TARGETS = 200
_SLOT_GENES = 100
_SLOT_FIELDS = {
    "names": "gene",
    "scores": "score",
    "logfoldchanges": "log2_fold_change",
    "pvals": "pvalue",
    "pvals_adj": "qvalue",
}


def genes(
    adata: AnnData,
    model: DesignOrModel,
    *,
    replicate_key: str | None = None,
    gene_list: str | Sequence[str] | None = None,
    indices: Cells = None,
    key_added: str | None = "scident_genes",
) -> pd.DataFrame:
    """Test every gene in every perturbation against the controls of the same lanes, from the counts.

    The unit of the test is the replicate if ``replicate_key`` is given, else the guide if a label has
    several, else the cell. Like :func:`hits`, it takes the model's setup and none of its weights.

    Parameters
    ----------
    adata
        The cells.
    model
        A :class:`scident.Design`, or a model, whose design is used.
    replicate_key
        The ``obs`` column of the donor, animal or experiment. If two or more hold both controls and perturbed
        cells, the comparison is made within each.
    gene_list
        Any genes of ``adata``, such as ``adata.var_names``. By default, the model's.
    indices
        The cells to use, controls included. Picking responders here makes the p-values too small, since
        they were chosen for differing.
    key_added
        Where in ``adata.uns`` to put the 100 most significant genes of up to 200 targets, for
        ``sc.pl.rank_genes_groups(adata, key=...)`` and its kin. ``None`` writes nothing.

    Returns
    -------
    One row per target and gene, each target's most significant first: ``perturbation``, ``gene``,
    ``log2_fold_change``, ``mean_control`` (counts in a cell of median depth), ``score`` (a signed z or t),
    ``pvalue``, ``qvalue`` (within the target), ``unit`` and ``status``, which is ``ok``, ``few cells`` or
    ``not estimable``. A target that cannot be tested has one row, with no gene.
    """
    screen = screen_of(adata, model, indices)
    screen.design.require_counts("tl.genes")
    columns = listed_genes(adata.var_names, screen.genes if gene_list is None else gene_list, "adata")
    columns = pd.unique(columns)
    stratum, units = _units(adata, screen, replicate_key)
    results, matching, replicated = gene_tests(screen.rates(columns), screen.target, stratum, units)
    results["qvalue"] = stats.false_discovery_control(results["pvalue"], axis=1)

    status = screen.status(matching)
    order = np.lexsort([-np.abs(results["score"]), results["pvalue"]])
    tested = status == OK
    target, rank = np.nonzero(tested[:, None] | (np.arange(len(columns)) == 0))
    gene, tested = order[target, rank], tested[target]
    unit = "cell" if not replicated else "guide" if replicate_key is None else "replicate"
    table = pd.DataFrame(
        {
            "perturbation": pd.Categorical.from_codes(target, screen.targets.rename(None)),
            "gene": pd.Categorical.from_codes(np.where(tested, gene, -1), adata.var_names[columns].tolist()),
            **{name: np.where(tested, values[target, gene], np.nan) for name, values in results.items()},
            "unit": pd.Categorical.from_codes(np.where(tested, 0, -1), [unit]),
            "status": pd.Categorical(status)[target],
        }
    )
    if key_added is not None:
        adata.uns = {key: value for key, value in adata.uns.items() if key != key_added}
        if tested.any():
            adata.uns[key_added] = _scanpy_slot(table[tested & (rank < _SLOT_GENES)], screen.design)
    return table


def _units(adata: AnnData, screen: Screen, replicate_key: str | None) -> tuple[np.ndarray, Units]:
    """Return the strata and the units."""
    if replicate_key is None:
        return screen.stratum, Units(screen.guide, paired=False)
    code = clean_labels(obs_column(adata, "replicate_key", replicate_key)).codes[screen.rows].astype(int)
    if (code < 0).any():
        raise ValueError(
            f"replicate_key={replicate_key!r} has no value for cell "
            f"{adata.obs_names[screen.rows[code < 0].min()]!r}. Fill in the value or drop the cell."
        )
    if len(np.intersect1d(code[screen.control], code[~screen.control])) < 2:
        return screen.stratum, Units(code, paired=False)
    return np.unique(screen.stratum * (code.max() + 1) + code, return_inverse=True)[1], Units(
        code, paired=True
    )


def _scanpy_slot(top: pd.DataFrame, design: Design) -> dict[str, object]:
    groups = top.groupby("perturbation", observed=True)
    strength = groups["score"].agg(lambda score: np.square(score).sum())
    labels = strength.nlargest(_SLOT_TARGETS).index
    room = np.cumsum([len(label.encode()) + _FIELD_BYTES for label in labels]) <= _SLOT_BYTES
    labels = labels[room].sort_values()
    tables = [groups.get_group(label).sort_values("score", ascending=False) for label in labels]
    parameters = {
        "groupby": design.perturbation_key,
        "reference": design.control[0],
        "method": "scident",
        "use_raw": False,
        "corr_method": "benjamini-hochberg",
    }
    return {"params": parameters} | {
        field: np.rec.fromarrays(
            [table[column].to_numpy() for table in tables],
            dtype=[(label, object if column == "gene" else float) for label in labels],
        )
        for field, column in _SLOT_FIELDS.items()
    }
