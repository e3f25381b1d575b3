"""Whether to believe a screen's results, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import pandas as pd
from scipy import stats

from scident._keys import CONTROL_GUIDE, SHUFFLED, UNIDENTIFIED
from scident.pl._style import MAP_NAMES

from ._wording import some

if TYPE_CHECKING:
    from ._results import Results

_LEVEL = 0.05
# The self-check fails if chance would give as many false calls less often than this.
_ALARM = 0.01
# Fewer own genes than this say little about whether the screen worked.
_MIN_OWN_GENES = 3
_LEAKS = {
    "background": "Colour it by target before you take an island for a cell type.",
    "salient": "Colour it by that column before you take an island for a response.",
}
_UNITS = {
    "replicate": "A change had to exceed the differences between replicates.",
    "guide": "A change had to exceed the differences between control guides.",
}


@dataclass(frozen=True)
class Verdict:
    """Whether to believe the hits and the genes. :meth:`Results.cautions` lists what speaks against them.

    Attributes
    ----------
    level
        ``sound`` if every check passed; ``care`` if there are cautions, or a check could not be made; and
        ``unsound`` if nothing could be tested, or the self-check gave more false calls than chance allows.
    text
        The verdict, in a sentence.
    checks
        What the checks found, a sentence each.
    """

    level: Literal["sound", "care", "unsound"]
    text: str
    checks: list[str]


def verdict(results: Results) -> Verdict:
    """Weigh the checks. The model has no part in those tests, so its cautions do not count here."""
    unit = _unit(results)
    checks = [
        line
        for line in (_self_check(results), _cis_check(results), _UNITS.get(unit), _own_genes(results))
        if line
    ]
    n_targets = results.hits["pvalue"][results.hits["status"] != CONTROL_GUIDE].count()
    n_drugs = 0 if results.doses is None else results.doses.drugs["pvalue"].count()
    if n_drugs:
        checks.append(
            "A trend with dose had to exceed the scatter of wells. The self-check does not cover it."
        )
    if not n_targets and not n_drugs:
        return Verdict("unsound", "No conclusion: no perturbation could be tested.", [])
    if _too_many_false_calls(results):
        return Verdict("unsound", "Do not rely on these results: the self-check gives false hits.", checks)
    if unit == "cell":
        text = (
            "Provisional: there are no replicates or control guides to tell effects from sample differences."
        )
        return Verdict("care", text, checks)
    if results.self_check is None or not len(results.self_check) or not n_targets:
        return Verdict("care", "Use with care: the rate of false calls could not be checked.", checks)
    if _screen_cautions(results):
        return Verdict("care", "Use with care: the self-check passed, but see the cautions.", checks)
    return Verdict("sound", "Sound: the self-check passed, and no check found a fault in the design.", checks)


def cautions(results: Results) -> list[str]:
    """Return every reason for doubt: the gravest first, and the model's last."""
    return _screen_cautions(results) + _model_cautions(results)


def _unit(results: Results) -> str:
    return next(iter(results.genes["unit"].dropna().unique()), "")


def _self_check(results: Results) -> str:
    check = results.self_check
    if check is None:
        return ""
    if not len(check):
        return "Self-check: there was nothing to shuffle."
    sentences = []
    for kind, rows in check.groupby("kind", sort=False):
        n_hits, n_with_genes = _false_calls(rows)
        tested = (
            "shuffles of the labels were analysed"
            if kind == SHUFFLED
            else "control guides were tested like targets"
        )
        sentences.append(
            f"{len(rows):,} {tested}. {n_hits:,} had p under 0.05 (chance gives 0 to "
            f"{_most_by_chance(len(rows), _LEVEL):,}), and {n_with_genes:,} had a changed gene (chance "
            f"gives 0 to {_most_by_chance(len(rows), results.fdr):,})."
        )
    if _has_clear_hit(check):
        sentences.append("One shuffle gave a hit far stronger than chance would.")
    return f"Self-check: {' '.join(sentences)}"


def _cis_check(results: Results) -> str:
    if results.cis is None or not len(rows := results.cis.self_check.dropna(subset="pvalue")):
        return ""
    return (
        f"In the genes near the targets, {_false_calls(rows)[1]:,} of {len(rows):,} such checks had a "
        f"changed gene (chance gives 0 to {_most_by_chance(len(rows), results.fdr):,})."
    )


def _most_by_chance(n_tests: int, rate: float) -> int:
    """Return the most false calls with which the self-check passes."""
    return int(stats.binom.isf(_ALARM, n_tests, rate))


def _false_calls(check: pd.DataFrame) -> tuple[int, int]:
    return (check["pvalue"] < _LEVEL).sum(), (check["n_genes_called"] > 0).sum()


def _too_many_false_calls(results: Results) -> bool:
    checks = results.self_check, results.cis and results.cis.self_check
    return any(_fails(check, results.fdr) for check in checks if check is not None)


def _has_clear_hit(check: pd.DataFrame) -> bool:
    """A shuffle leaves no real difference, so one clear hit is too many. A control guide may have one."""
    shuffles = check["pvalue"][check["kind"] == SHUFFLED]
    return bool(len(shuffles) * shuffles.min() < _ALARM / 2)


def _fails(check: pd.DataFrame, fdr: float) -> bool:
    kept = check[~check["excluded"].astype(bool)]
    return _has_clear_hit(kept) or any(
        n > _most_by_chance(len(rows), rate)
        for _, rows in kept.groupby("kind")
        for n, rate in zip(_false_calls(rows), (_LEVEL, fdr), strict=True)
    )


def _own_gene_counts(results: Results) -> tuple[int, int]:
    """Count the targets whose own gene moved as it should, and those whose own gene was tested."""
    if results.guides is None:
        return 0, 0
    targets = results.guides.targets
    intended = targets["own_log2_fold_change"] * (1 if results.guides.modality == "activation" else -1)
    return ((intended > 0) & (targets["own_qvalue"] <= results.fdr)).sum(), intended.count()


def _own_genes(results: Results) -> str:
    n_moved, n_measured = _own_gene_counts(results)
    if results.guides is None or not n_measured:
        return ""
    verb = "rose" if results.guides.modality == "activation" else "fell"
    return f"The targeted gene itself {verb} in {n_moved:,} of {n_measured:,} cases where it was measured."


def _screen_cautions(results: Results) -> list[str]:
    lines = []
    if _too_many_false_calls(results):
        lines.append(
            "The self-check made more false calls than chance allows, so the real error rate is above the "
            "stated one. Look for a lane, a sample or a covariate that the design does not name."
        )
    if _unit(results) == "cell":
        lines.append(
            "There are no replicates and under three control guides, so effects are judged against the "
            "noise between cells alone. Whatever else differs between the samples counts as an effect."
        )
    n_moved, n_measured = _own_gene_counts(results)
    if n_measured >= _MIN_OWN_GENES and not n_moved:
        lines.append(
            "No target changed its own gene. A knock-out can leave the RNA; otherwise the perturbations may "
            "have failed, or the labels may not belong to these cells."
        )
    lines += results.audit.concerns
    check = results.self_check
    if check is not None and check["excluded"].any() and not results.settings.get("excluded_guides"):
        lines.append(
            "Control guides with an effect of their own, which do not count as controls: "
            f"{some(check.index[check['excluded']])}."
        )
    if results.guides is not None:
        guides = results.guides.guides
        flagged = guides[guides["verdict"] != CONTROL_GUIDE].groupby("flag")["guide"]
        lines += results.guides.cautions
        if flags := [f"“{flag}”: {some(names)}" for flag, names in flagged]:
            lines.append(f"Guides flagged {'; '.join(flags)}.")
    return lines


def _model_cautions(results: Results) -> list[str]:
    faults = model_verdict(results)[1:]
    return [f"About the model, which no hit or gene rests on: {' '.join(faults)}"] if faults else []


def model_verdict(results: Results) -> list[str]:
    """Say whether to use the maps, and then what to do about each fault."""
    if results.model is None:
        return []
    leaks = [] if results.trust is None else results.trust[results.trust["status"] == "leak"].itertuples()
    faults = [
        f"The {MAP_NAMES[row.block].lower()} map shows {row.column!r}, which explains {row.variance:.0%} "
        f"of it. {_LEAKS[row.block]}"
        for row in leaks
    ]
    found = results.programmes
    if found is not None and len(loose := found.cautions.index[found.cautions == UNIDENTIFIED]):
        faults.append(f"Another fit may give other axes for {some(loose, 3)}. Do not name those.")
    return results.model.report().verdict(faults)
