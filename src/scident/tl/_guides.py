"""Whether each guide worked."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Literal, get_args

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from scident._arguments import require_choice, require_rate
from scident._effects import Engine, evidence_without, guide_evidence, target_evidence
from scident._keys import CONTROL_GUIDE, FAILED, NEIGHBOUR_FLAG, OK, PHENOTYPE, UNMEASURED
from scident._selection import Cells
from scident._stats._fdr import Z, qvalues

from ._groups import Groups
from ._inputs import DesignOrModel, engine_of

Modality = Literal["interference", "activation", "knockout"]

# A guide failed only if its interval rules out this much change in its own gene, in log2: 40% less.
_MEANINGFUL = -np.log2(0.6)
# A guide is weaker than its siblings with under this share of their effect, by this many standard errors.
_WEAKER = 0.5
_WEAKER_FLAG = "weaker than its siblings"
_MARGIN = 2.5
# A working guide has this share of its siblings' change in the own gene.
_AS_SIBLINGS = 0.75
_OFF_TARGET_FLAG = "phenotype, but own gene unchanged"
_CANNOT_TELL = "cannot tell"
# An inferred modality needs no caution if most targets fit it, with this probability.
_SURE = 0.95
_SHOWN = [
    "n_cells",
    "own_gene",
    "own_log2_fold_change",
    "own_low",
    "own_high",
    "own_qvalue",
    "phenotype_qvalue",
]
_NEIGHBOUR = ["neighbour", "neighbour_log2_fold_change", "neighbour_qvalue"]


@dataclass(frozen=True, repr=False)
class Guides:
    """A verdict on each guide and each target. Print it for the counts.

    Attributes
    ----------
    guides
        One row per ``perturbation`` and ``guide``, controls included.

        ``own_gene``, ``own_log2_fold_change``, ``own_low``, ``own_high``, ``own_qvalue``
            The change in the target's own gene, with its 95% interval.
        ``phenotype_qvalue``
            For a change in any other gene. With a genome, the genes within 500 kb of the targeted one do not
            count, nor those that were :func:`lost with its chromosome <chromosome_loss>`.
        ``neighbour``, ``neighbour_log2_fold_change``, ``neighbour_qvalue``
            With a genome: the gene within 500 kb that fell along with the target's own, or rose along with
            it. The first two are NaN unless that is significant.
        ``agreement``, ``agreement_low``, ``agreement_high``
            How much of its sibling guides' effect on other genes this guide has: 1 is as much, and 0 is none.
            NaN if the siblings have no clear effect.
        ``verdict``
            ``has a phenotype``; ``knocked down, no other effect`` or ``activated, no other effect``;
            ``failed``; ``own gene not measured``; ``no effect seen``, for a knock-out that leaves its RNA;
            ``cannot tell``, where the interval is too wide; ``control guide``; or a reason of :func:`hits`
            for not testing.
        ``flag``
            ``phenotype, but own gene unchanged``, ``weaker than its siblings``, ``effect that its siblings
            lack``, ``own gene moves the wrong way``, ``moves a neighbouring gene`` or ``control guide with
            an effect``.
    targets
        By target: the same for its cells together, with ``n_guides`` and how many of those ``n_failed``.
        Guides with the flag ``phenotype, but own gene unchanged`` are left out, as likely off target.
        If the mix of cell types changed, ``phenotype_qvalue_within`` is for a change within the types.
    modality
        What the guides were taken to do.
    cautions
        A sentence if the modality was inferred, and is in doubt.
    """

    guides: pd.DataFrame
    targets: pd.DataFrame
    modality: Modality
    cautions: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        counts = self.guides["verdict"][self.guides["verdict"] != CONTROL_GUIDE].value_counts()
        verdicts = "; ".join(f"{verdict}: {n:,}" for verdict, n in counts.items())
        return f"Guides, read as {self.modality}. {verdicts[:1].upper()}{verdicts[1:]}."


def guides(
    adata: AnnData,
    model: DesignOrModel,
    *,
    modality: Modality | None = None,
    groupby: str | None = None,
    fdr: float = 0.05,
    indices: Cells = None,
) -> Guides:
    """Say whether each guide and each target changed its own gene, and anything else.

    A target finds its gene by its symbol or its identifier. Without a ``guide_key``, each label is one guide.

    Parameters
    ----------
    adata, model, groupby, fdr, indices
        As in :func:`hits`. With ``groupby``, both tables have a row for each ``group``.
    modality
        ``"interference"`` lowers the target's RNA, and ``"activation"`` raises it. A ``"knockout"`` can work
        and leave the RNA, so its guides fail only by lacking the effect of their siblings. By default it is
        read from the targets' own genes.
    """
    require_rate(fdr=fdr)
    engine = engine_of(adata, model, indices)
    engine.design.require_counts("tl.guides")
    modality, cautions = read_modality(engine, modality, fdr)
    judged = partial(_judged, modality=modality, cautions=cautions)
    return judged(engine, fdr) if groupby is None else Groups(adata, engine, groupby).each(judged, fdr)


def _judged(engine: Engine, fdr: float, modality: Modality, cautions: list[str]) -> Guides:
    targets = _with_intervals(target_evidence(engine))
    table = _with_intervals(
        engine.screen.guides[["perturbation", "guide"]].join(guide_evidence(engine), how="right")
    )
    table = _with_siblings(table, modality)
    table["flag"] = _flags(table, modality, fdr)
    table["verdict"] = _verdicts(table, modality, fdr)

    targets = _judged_targets(engine, targets, table[table["flag"] == _OFF_TARGET_FLAG], modality, fdr)
    by_target = (table["verdict"] == FAILED).groupby(table["perturbation"])
    counts = by_target.agg(n_guides="size", n_failed="sum").reindex(targets.index, fill_value=0)
    shown = _SHOWN + _NEIGHBOUR * (engine.screen.aims.genome is not None)
    columns = [
        "perturbation",
        "guide",
        *shown,
        "agreement",
        "agreement_low",
        "agreement_high",
        "verdict",
        "flag",
    ]
    controls = _control_guides(engine, fdr)
    everyone = pd.concat([table, controls] if len(controls) else [table], ignore_index=True)[columns]
    targets = targets[shown].join(counts).join(targets["verdict"])
    if (within := engine.beside(fdr)) is not None:
        targets["phenotype_qvalue_within"] = qvalues(target_evidence(within)["pvalue"])
    return Guides(_with_neighbours(everyone, fdr), _with_neighbours(targets, fdr), modality, cautions)


def _with_intervals(table: pd.DataFrame) -> pd.DataFrame:
    margin = Z * table["own_standard_error"]
    return table.assign(
        own_low=table["own_log2_fold_change"] - margin,
        own_high=table["own_log2_fold_change"] + margin,
        own_qvalue=qvalues(table["own_pvalue"].to_numpy(float)),
        phenotype_qvalue=qvalues(table["pvalue"].to_numpy(float)),
        neighbour_qvalue=qvalues(table["neighbour_pvalue"].to_numpy(float)),
    )


def _with_neighbours(table: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Name only the neighbours that moved."""
    if "neighbour" not in table:
        return table
    return table.assign(
        **{name: table[name].where(table["neighbour_qvalue"] <= fdr) for name in _NEIGHBOUR[:2]}
    )


def read_modality(engine: Engine, given: Modality | None, fdr: float) -> tuple[Modality, list[str]]:
    """Return what the guides do, as it is given or as the own genes say, and a caution if they leave doubt.

    Interference makes a useful change in most targets, though some fail. A knock-out lowers the RNA only
    by nonsense-mediated decay, which is mostly weaker.
    """
    require_choice("modality", given, (None, *get_args(Modality)))
    if given is not None:
        return given, []
    targets = _with_intervals(target_evidence(engine))
    change = targets["own_log2_fold_change"]
    moved = targets["own_qvalue"] <= fdr
    n_clear = (moved | (targets["own_low"] > -_MEANINGFUL)).sum()
    n_raised = (moved & (change > 0)).sum()
    n_lowered = (moved & (change <= -_MEANINGFUL)).sum()
    modality: Modality
    if n_raised > (moved & (change < 0)).sum():
        modality = "activation"
    else:
        modality = "interference" if 2 * n_lowered >= max(n_clear, 1) else "knockout"
    n_fitting = {"activation": n_raised, "interference": n_lowered, "knockout": n_clear - n_lowered}[modality]
    # The prior on the share that fits is Jeffreys'. With no own gene measured, no verdict is at stake.
    if stats.beta.sf(0.5, n_fitting + 0.5, n_clear - n_fitting + 0.5) >= _SURE or change.isna().all():
        return modality, []
    return modality, [
        f"The guides were read as {modality}, which is uncertain: of the own genes that give a clear answer "
        f"({n_clear:,}), {n_lowered:,} fell by 40% or more and {n_raised:,} rose. The verdicts depend "
        "on it, so set modality (--modality) to interference, activation or knockout."
    ]


def _judged_targets(
    engine: Engine, targets: pd.DataFrame, suspects: pd.DataFrame, modality: Modality, fdr: float
) -> pd.DataFrame:
    """Add each target's verdict, which its guides that are likely off target have no part in."""
    undecided = pd.Index(suspects["perturbation"].unique())
    if len(suspects):
        others = evidence_without(engine, suspects.index)
        others = others[others["status"] == OK]
        undecided = undecided.difference(others.index)
        targets = _with_intervals(pd.concat([targets.drop(others.index), others]).loc[targets.index])
    verdicts = _verdicts(targets, modality, fdr)
    return targets.assign(verdict=verdicts.mask(targets.index.isin(undecided), _CANNOT_TELL))


def _intended(table: pd.DataFrame, modality: Modality) -> pd.Series:
    """Return the own gene's change, signed so that what the guide should do is positive."""
    return table["own_log2_fold_change"] * (1 if modality == "activation" else -1)


def _with_siblings(table: pd.DataFrame, modality: Modality) -> pd.DataFrame:
    """Add the siblings' mean change in the own gene, where that is clear, and its variance."""

    def of_siblings(values: pd.Series) -> pd.Series:
        return values.fillna(0).groupby(table["perturbation"]).transform("sum") - values.fillna(0)

    weight = table["own_standard_error"] ** -2
    precision = of_siblings(weight).where(lambda total: total > 1e-9)
    change = of_siblings(weight * _intended(table, modality)) / precision
    return table.assign(
        siblings_change=change.where(change * np.sqrt(precision) > _MARGIN),
        siblings_variance=1 / precision,
        agreement_low=table["agreement"] - Z * table["agreement_error"],
        agreement_high=table["agreement"] + Z * table["agreement_error"],
    )


def _flags(table: pd.DataFrame, modality: Modality, fdr: float) -> pd.Series:
    change = _intended(table, modality)
    error = np.sqrt(table["own_standard_error"] ** 2 + _WEAKER**2 * table["siblings_variance"])
    weaker_rna = change + _MARGIN * error < _WEAKER * table["siblings_change"]
    weaker_effect = table["agreement"] + _MARGIN * table["agreement_error"] < _WEAKER
    has_effect = table["phenotype_qvalue"] <= fdr
    # One guide's effect may be its own. It takes two to show what the target does.
    weaker_effect &= has_effect.groupby(table["perturbation"]).transform("sum") - has_effect >= 2
    alone = (table["reverse"] + _MARGIN * table["reverse_error"] < _WEAKER) & has_effect
    # The two slopes' product is the share of its effect that lies along the siblings'. If that is most of it,
    # the guide is only the stronger.
    alone &= ~(table["agreement"].clip(0) * table["reverse"] >= _WEAKER)
    # A knock-out's RNA depends on where it cuts, and says little about how well it works.
    by_rna = modality != "knockout"
    # Siblings that hit the gene as hard would echo an effect that came from the gene.
    as_hard = (table["siblings_change"] >= change.clip(0) * _WEAKER) | (not by_rna)
    # A wide interval does not show that a gene is unchanged, and an effect that siblings share is on target.
    expected = (_AS_SIBLINGS * table["siblings_change"]).fillna(_MEANINGFUL)
    unchanged = (table["own_qvalue"] > fdr) & (change + Z * table["own_standard_error"] < expected)
    shared = table["agreement"] > _MARGIN * table["agreement_error"]
    flags = {
        _OFF_TARGET_FLAG: has_effect & unchanged & ~shared & by_rna,
        "effect that its siblings lack": alone & as_hard,
        _WEAKER_FLAG: weaker_effect | (weaker_rna & by_rna),
        "own gene moves the wrong way": (change < 0) & (table["own_qvalue"] <= fdr) & by_rna,
        NEIGHBOUR_FLAG: table["neighbour_qvalue"] <= fdr,
    }
    found = pd.Series(np.select(list(flags.values()), list(flags), ""), table.index, object)
    return found.mask(found == "")


def _verdicts(table: pd.DataFrame, modality: Modality, fdr: float) -> pd.Series:
    change = _intended(table, modality)
    # Where even the siblings change the gene little, a guide need not do more.
    expected = np.fmin(_MEANINGFUL, _AS_SIBLINGS * table.get("siblings_change", np.nan))
    ruled_out = change + Z * table["own_standard_error"] < expected
    word = "activated" if modality == "activation" else "knocked down"
    verdicts = {
        PHENOTYPE: table["phenotype_qvalue"] <= fdr,
        f"{word}, no other effect": (change > 0) & (table["own_qvalue"] <= fdr),
        FAILED: (ruled_out & (modality != "knockout")) | (table.get("flag", "") == _WEAKER_FLAG),
        UNMEASURED: change.isna(),
        "no effect seen": ruled_out,
    }
    found = np.select(list(verdicts.values()), list(verdicts), _CANNOT_TELL)
    return table["status"].mask(table["status"] == OK, found)


def _control_guides(engine: Engine, fdr: float) -> pd.DataFrame:
    table = engine.screen.guides.query("is_control").assign(verdict=CONTROL_GUIDE)
    if len(tested := engine.control_guides):
        table["phenotype_qvalue"] = pd.Series(qvalues(tested["pvalue"]), tested.index)
        flagged = table.index.isin(tested.index[tested["excluded"]]) | (table["phenotype_qvalue"] <= fdr)
        table["flag"] = pd.Series("control guide with an effect", table.index, object).where(flagged)
    return table
