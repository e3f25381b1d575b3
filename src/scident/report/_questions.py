"""The findings of the experiment's own questions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from scident._keys import HIT
from scident._labels import readable

from ._targets import changed, of_targets, prominent, summary
from ._wording import arrow, counted, named, some

if TYPE_CHECKING:
    from ._results import Results


def contrasts(results: Results) -> str:
    """Say which contrasts differ, and in which genes."""
    return _differing(
        summary(results.contrasts, results.contrast_genes, results.fdr), "contrast", "showed a difference"
    )


def group_interactions(results: Results) -> str:
    """Say which responses differ from those in the reference group."""
    table = summary(results.group_interactions, results.group_interaction_genes, results.fdr)
    if table is None:
        return ""
    table["perturbation"] += " in " + table["group"].astype(str)
    return _differing(table, "response", f"differed from that in “{table['reference_group'].iloc[0]}”")


def _differing(table: pd.DataFrame | None, noun: str, verb: str) -> str:
    if table is None:
        return ""
    hits = table[table["status"] == HIT]
    genes = (hits["n_up"] + hits["n_down"]).astype(int).map(lambda n: counted(n, "gene"))
    words = hits["leading"].map(": {}".format, na_action="ignore").fillna("")
    parts = [*map("{} ({}{})".format, hits["perturbation"], genes, words)]
    untested = table[table["pvalue"].isna()].groupby("status")["perturbation"]
    reasons = "".join(f" No test ({status}) for {some(names, 3)}." for status, names in untested)
    share = f"{len(parts):,} of {counted(table['pvalue'].count(), f'tested {noun}')}"
    return f"{share} {verb}{named(parts, 3, '; ')}.{reasons}"


def signatures(results: Results) -> str:
    """Say which targets moved a gene set, each with its leading one."""
    if results.signatures is None or not (table := of_targets(results, results.signatures))["pvalue"].count():
        return ""
    moved = changed(table, results.fdr)
    best = moved.sort_values("pvalue", kind="stable").drop_duplicates("perturbation")
    parts = [
        f"{row.perturbation} ({readable(row.signature)}{arrow(row.log2_fold_change)}, "
        f"of {counted(row.n_genes, 'gene')})"
        for row in best.itertuples()
    ]
    share = f"{moved['signature'].nunique():,} of {counted(table['signature'].nunique(), 'tested gene set')}"
    return f"{counted(len(parts), 'perturbation')} moved {share}{named(parts, 2, '; ')}."


def replicates(results: Results) -> str:
    """Say how many replicates agree on the hits, and on the genes."""
    if results.replicates is None:
        return ""
    hits = results.replicates.hits.drop_duplicates("perturbation")
    genes = results.replicates.genes.drop_duplicates(["perturbation", "gene"])
    counts = " with enough cells in two replicates" * bool((hits["n_replicates"] < 2).any())
    hits, genes = (x[x["n_replicates"] > 1] for x in (hits, genes))
    if not len(hits):
        return ""
    split = hits[hits["n_agree"] < hits["n_replicates"]]
    text = f"Every replicate agrees on {len(hits) - len(split):,} of {counted(len(hits), 'hit')}{counts}"
    if len(genes):
        n_whole = (genes["n_agree"] == genes["n_replicates"]).sum()
        text += f", and on {n_whole:,} of {counted(len(genes), 'change')} in a gene"
    first = hits["perturbation"].iloc[0]
    leading = prominent(results.genes[results.genes["perturbation"] == first], results.fdr)
    shown = [
        f"{row.gene}{arrow(row.overall_log2_fold_change)} in {row.n_agree} of {row.n_replicates}"
        for row in leading[["perturbation", "gene"]].merge(genes).itertuples()
    ]
    parts = [f"{row.perturbation} ({row.n_agree} of {row.n_replicates})" for row in split.itertuples()]
    return (
        f"{text}."
        + f" With {first}{named(shown)}." * bool(shown)
        + f" Not all agree on {some(parts, 4)}." * bool(parts)
    )


def times(results: Results) -> str:
    """Say when the largest responses first show, and which grow or fade."""
    if (course := results.time_course) is None:
        return ""
    if not course.points["pvalue"].count():
        return "No perturbation could be tested at any single time."

    def when(time: float) -> str:
        unit = course.time_unit or "time"
        return f"{time:g} {unit}" if unit in ("s", "min", "h") else f"{unit} {time:g}"

    shown = course.targets.dropna(subset="first_time").itertuples()
    parts = [f"{row.perturbation} (from {when(row.first_time)})" for row in shown]
    order = ". From the largest" * (len(parts) > 1)
    text = f"{counted(len(parts), 'perturbation')} had a response at some time{order}{named(parts, 3, '; ')}."
    for status in "grows", "fades":
        if len(names := course.targets["perturbation"][course.targets["status"] == status]):
            text += f" The response {status} for {len(names):,}{named(names, 4)}."
    return text
