"""A question's row for each comparison: in all cells together, or by group."""

from __future__ import annotations

import numpy as np
import pandas as pd

from scident._effects import Effects, Engine, agreement, composition_share
from scident._keys import BOTH, CANNOT_TELL, HIT, MIX, NO_EFFECT, OK, ONLY_MIX, WITHIN_TYPES
from scident._stats._fdr import qvalues
from scident._stats._hypothesis import Hypothesis

from ._question import Question


def hit_rows(question: Question, hypothesis: Hypothesis, fdr: float) -> pd.DataFrame:
    """Return the table of :func:`hits`."""
    if question.groups is None:
        whole = question.whole
        table = _with_mix(whole, _judged(_tests(whole, hypothesis, fdr), whole.table, fdr), fdr)
        table = table.sort_values(["pvalue", "effect"], ascending=[True, False])
        return question.described(table, table.index)
    table = hits_by_group(question, hypothesis, fdr)
    if question.reference_group is None:
        pvalues = pd.Series([x.pvalue for x in question.differences], question.index)
        targets = table.index.get_level_values(0)
        table["pvalue_differs"] = pvalues[targets].to_numpy()
        table["qvalue_differs"] = qvalues(pvalues)[question.index.get_indexer(targets)]
    return table


def hits_by_group(question: Question, hypothesis: Hypothesis, fdr: float) -> pd.DataFrame:
    """Return each group's rows, with q-values over them all."""
    assert question.groups is not None
    parts = question.by_group.items()
    table = _judged(
        question.stack({name: _tests(x, hypothesis, fdr) for name, x in parts}), question.layout, fdr
    )
    rows = {name: table.xs(name, level="group").loc[x.table.index] for name, x in parts}
    described = question.stack({name: _with_mix(x, rows[name], fdr) for name, x in parts})
    table = described.fillna(table).astype({"n_cells": int, "n_matched": int})
    table["strength"] = question.strengths()
    if question.groups.are_replicates:
        effects = [question.by_group.get(name) for name in question.groups.names]
        table["agreement"] = np.concatenate([agreement(effects, name) for name in question.index])
        by_target = table.assign(agrees=table["agreement"] > 0).groupby("perturbation", sort=False)
        table["n_agree"] = by_target["agrees"].transform("sum")
        table["n_replicates"] = by_target["agreement"].transform("count")
        table["spread"] = by_target["effect"].transform("std")
    best = table["pvalue"].groupby("perturbation", sort=False).transform("min")
    table = table.iloc[np.argsort(best.to_numpy(), kind="stable")]
    return question.described(table, table.index.get_level_values(0))


def _tests(effects: Effects, hypothesis: Hypothesis, fdr: float) -> pd.DataFrame:
    """Return the hit test, and the p-values of the tests that stand beside it, each named for its q-value."""
    table = effects.hits_under(hypothesis).assign(mix_qvalue=np.nan, qvalue_within=np.nan)
    if effects.composition is not None:
        table["mix_qvalue"] = np.where(effects.tested, effects.composition.any_type, np.nan)
    if (within := effects.beside(fdr)) is not None:
        table["qvalue_within"] = within.hits_under(hypothesis)["pvalue"]
    if effects.screen.design.guide_key is not None:
        table["qvalue_two_guides"] = np.nan if effects.two_guides is None else effects.two_guides.pvalue
    return table


def _judged(tests: pd.DataFrame, targets: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Adjust each kind of p-value over all the rows."""
    beside = tests.filter(like="qvalue")
    table = with_status(tests.drop(columns=[*beside, "share_small"]).join(targets), fdr, HIT, NO_EFFECT)
    table = table.join(beside.apply(qvalues)).join(tests["share_small"])
    if "qvalue_two_guides" in table:
        table["qvalue_two_guides"] = table["qvalue_two_guides"].clip(lower=table["qvalue"])
    return table


def _with_mix(effects: Effects, table: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Say what changed, given a row for each comparison. Only an engine tests the mix."""
    is_hit = table["status"] == HIT
    is_mixed = table["mix_qvalue"] <= fdr
    changes = {
        CANNOT_TELL: is_mixed & table["qvalue_within"].isna(),
        BOTH: is_mixed & (table["qvalue_within"] <= fdr),
        ONLY_MIX: is_mixed,
        WITHIN_TYPES: is_hit & isinstance(effects, Engine),
    }
    change = np.array([*changes, None])[np.select(list(changes.values()), range(len(changes)), -1)]
    share = pd.Series(change, table.index).map({ONLY_MIX: 1.0, WITHIN_TYPES: 0.0}).astype(float)
    if isinstance(effects, Engine):
        share[change == BOTH] = [composition_share(effects, name) for name in table.index[change == BOTH]]
    table = table.assign(status=table["status"].mask(is_mixed & ~is_hit, MIX))
    table.insert(table.columns.get_loc("mix_qvalue"), "change", change)
    table.insert(table.columns.get_loc("mix_qvalue"), "mix_share", share)
    return table


def with_status(table: pd.DataFrame, fdr: float, found: str, not_found: str) -> pd.DataFrame:
    """Put ``qvalue`` after ``pvalue``, and turn the status of what was tested into a verdict."""
    table = table.copy()
    table.insert(table.columns.get_loc("pvalue") + 1, "qvalue", qvalues(table["pvalue"].to_numpy(float)))
    verdict = np.where(table["qvalue"] <= fdr, found, not_found)
    return table.assign(status=table["status"].mask(table["status"] == OK, verdict))
