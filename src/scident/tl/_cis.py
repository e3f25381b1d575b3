"""What each target did where it lies: to the genes around it, and to its chromosome."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_choice, require_rate
from scident._effects import Engine, target_evidence
from scident._keys import LOST, NO_LOSS, OK
from scident._screen import CIS_DISTANCE, cis_table
from scident._selection import Cells
from scident._stats._fdr import Z, qvalues
from scident._stats._hypothesis import Alternative, Hypothesis

from ._feature_rows import pair_rows
from ._guides import Modality, read_modality
from ._hit_rows import with_status
from ._inputs import DesignOrModel, engine_of, given_design
from ._self_check import checked

_NOT_EXPRESSED = "not expressed"
_FEW_GENES = "few genes"


@dataclass(frozen=True, repr=False)
class Cis:
    """The tests of the genes near each target. Print it for the counts.

    Attributes
    ----------
    pairs
        The rows of :func:`scident.pp.cis_pairs`, the most significant first, with ``log2_fold_change``,
        ``standard_error``, ``mean_control``, ``pvalue``, ``qvalue``, ``surely_small`` and ``status`` as in
        :func:`genes`. A gene in too few cells is ``not expressed``. Each ``kind`` has its own q-values, so
        that the sure changes of own genes make no room for false calls at enhancers.
    self_check
        The table of :func:`self_check`, for these genes and this alternative.
    distance, alternative
        How far the genes may lie, and whether they were tested for a fall (``less``), a rise or both.
    unplaced
        The targets that have no place on the genome, and so no pair.
    """

    pairs: pd.DataFrame
    self_check: pd.DataFrame
    distance: int
    alternative: Alternative
    unplaced: list[str]

    def __repr__(self) -> str:
        return f"Cis ({self.pairs['pvalue'].count():,} tested pairs, alternative={self.alternative!r})"


def cis(
    adata: AnnData,
    model: DesignOrModel,
    *,
    distance: int = CIS_DISTANCE,
    modality: Modality | None = None,
    alternative: Alternative | None = None,
    min_effect: float = 0,
    fdr: float = 0.05,
    indices: Cells = None,
) -> Cis:
    """Test each target on the genes near it, as an enhancer screen does. The cells need a genome.

    These pairs are few, so a change shows that would be lost among all genes.

    Parameters
    ----------
    adata, model, min_effect, fdr, indices
        As in :func:`genes` and :func:`hits`.
    distance
        As in :func:`scident.pp.cis_pairs`.
    modality, alternative
        Interference and knock-outs are tested for a fall, and activation for a rise, unless you set
        ``alternative``. Without either, the targets' own genes say which it is. If none of those changed,
        both directions are tested.
    """
    given_design(model).require_counts("tl.cis")
    require_rate(fdr=fdr)
    engine = engine_of(adata, model, indices)
    aims = engine.screen.aims
    pairs = cis_table(aims, engine.table.index, distance)
    require_choice("modality", modality, (None, *get_args(Modality)))
    hypothesis = Hypothesis(min_effect, alternative or _direction(engine, modality, fdr))
    table = pairs.join(pair_rows(engine, pairs["perturbation"], pairs["gene"].to_numpy(), hypothesis))
    table.insert(
        table.columns.get_loc("pvalue") + 1, "qvalue", table.groupby("kind")["pvalue"].transform(qvalues)
    )
    status = engine.table["status"][table["perturbation"]].to_numpy()
    table["status"] = np.where((status == OK) & table["pvalue"].isna(), _NOT_EXPRESSED, status)
    table["gene"] = engine.names[table["gene"]]
    check = checked(adata, engine, pairs["gene"].to_numpy(), Hypothesis(0, hypothesis.alternative), fdr)
    table = table.sort_values("pvalue", kind="stable", ignore_index=True)
    return Cis(table, check, distance, hypothesis.alternative, [*aims.parts.difference(aims.places.index)])


def _direction(engine: Engine, modality: Modality | None, fdr: float) -> Alternative:
    if modality is None and not (qvalues(target_evidence(engine)["own_pvalue"]) <= fdr).any():
        return "two-sided"
    return "greater" if read_modality(engine, modality, fdr)[0] == "activation" else "less"


def chromosome_loss(
    adata: AnnData, model: DesignOrModel, *, fdr: float = 0.05, indices: Cells = None
) -> pd.DataFrame:
    """Test whether each target's cells lost a part of the chromosome that was cut. The cells need a genome.

    A cut by Cas9 can cost a cell the arm beyond it, or the whole chromosome. Hundreds of genes then fall
    together, which passes for a response. Where that is found at an FDR of 5%, the genes that it explains
    count neither as the target's phenotype nor in a programme. The arguments are those of :func:`hits`.

    Returns
    -------
    A row for each ``perturbation`` that has a place, or for each place of a pair, the most significant first.

    ``chromosome``, ``position``
        Where the guides cut.
    ``start``, ``end``, ``n_genes``, ``log2_fold_change``
        The stretch that fell most surely, its tested genes, and their mean change against other chromosomes.
    ``share_lost``, ``share_lost_low``, ``share_lost_high``
        The share of the cells that this stands for, if each lost one of two copies, with its 95% interval.
    ``pvalue``, ``qvalue``, ``status``
        The status is ``part of chromosome lost``, ``no loss found``, a reason of :func:`hits` for not
        testing, or ``few genes``: under 10 on this chromosome, or under 100 on the others.
    """
    given_design(model).require_counts("tl.chromosome_loss")
    require_rate(fdr=fdr)
    engine = engine_of(adata, model, indices)
    cis_table(engine.screen.aims, engine.table.index, 1)  # it says what is missing
    found = engine.losses.table
    ends = {"share_lost": 0, "share_lost_low": Z, "share_lost_high": -Z}
    shares = {
        name: (-2 * np.expm1(found["change"] + x * found["error"])).clip(0, 1) for name, x in ends.items()
    }
    status = engine.table["status"].to_numpy()[found["target"]]
    table = found[["chromosome", "position", "start", "end", "n_genes"]].convert_dtypes(convert_string=False)
    table = table.assign(
        log2_fold_change=found["change"] / np.log(2),
        **shares,
        pvalue=found["pvalue"],
        status=np.where((status == OK) & found["pvalue"].isna(), _FEW_GENES, status),
    )
    table.insert(0, "perturbation", engine.table.index[found["target"]])
    return with_status(table, fdr, LOST, NO_LOSS).sort_values("pvalue", kind="stable", ignore_index=True)
