"""What happened in a screen, in a line for each topic."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from scident._arguments import rounded
from scident._keys import (
    CONTROL_GUIDE,
    DEPLETED,
    FAILED,
    FEW_CELLS,
    HIT,
    MIX,
    NO_EFFECT,
    PHENOTYPE,
    UNMEASURED,
)

from . import _background, _crispr
from ._questions import contrasts, group_interactions, replicates, signatures, times
from ._targets import best_pathways, changed, cluster_names, of_targets, ranked
from ._wording import arrow, counted, named, some

if TYPE_CHECKING:
    from ._results import Results

_NAMED_HITS = 5


class Finding(NamedTuple):
    """A line of text, under a ``topic``, whose evidence is in a ``section`` of the page."""

    topic: str
    section: str
    text: str


def findings(results: Results) -> list[Finding]:
    """Return the findings, the main one first."""
    return [Finding(topic, section, text) for topic, section, find in _TOPICS if (text := find(results))]


def _hits(results: Results) -> str:
    table = ranked(results)
    if not table["pvalue"].count():
        return "No perturbation could be tested." if results.doses is None else ""
    hits = table.index[table["is_hit"]]
    order = ". From the largest effect" * (len(hits) > 1)
    share = f"{len(hits):,} of {table['pvalue'].count():,} tested perturbations"
    return (
        f"{share} changed expression{_counting(results)}, at a false discovery rate of "
        f"{100 * results.fdr:g}%{order}{named(hits, _NAMED_HITS)}."
    ) + _own_gene_only(results, hits)


def _counting(results: Results) -> str:
    """Say which changes count, unless all do."""
    way = {"two-sided": "", "greater": " upward", "less": " downward"}[results.alternative]
    return way + f" by more than {results.min_effect:g} in log2" * bool(results.min_effect)


def _own_gene_only(results: Results, hits: pd.Index) -> str:
    if results.guides is None:
        return ""
    targets = results.guides.targets.reindex(hits)
    targets = targets[targets["verdict"].astype(str).str.endswith("no other effect")]
    # The verdict is a test of all other genes together, which a change in one of them can escape.
    moved = changed(results.genes, results.fdr)
    is_own = moved["gene"].to_numpy(object) == targets["own_gene"].reindex(moved["perturbation"]).to_numpy(
        object
    )
    quiet = targets.index.difference(moved["perturbation"][~is_own], sort=False)
    return f" Of these, {len(quiet):,} showed only in the targeted gene{named(quiet)}." if len(quiet) else ""


def _two_guides(results: Results) -> str:
    table = ranked(results)
    if "qvalue_two_guides" not in table or not table["is_hit"].any():
        return ""
    qvalue = table["qvalue_two_guides"][table["is_hit"]]
    held = qvalue.index[qvalue <= results.fdr]
    share = f"{len(held):,} of {counted(len(qvalue), 'hit')}"
    parts = [f"{share} held with any one guide left out."]
    if len(alone := qvalue.index[qvalue > results.fdr]):
        parts.append(f"{len(alone):,} may rest on one guide{named(alone)}.")
    if len(single := qvalue.index[qvalue.isna()]):
        parts.append(f"{len(single):,} had no second guide to check with{named(single)}.")
    if results.guides is not None:
        controls = results.guides.guides.query("verdict == @CONTROL_GUIDE and phenotype_qvalue.notna()")
        if len(controls):
            share = f"{controls['flag'].count():,} of {counted(len(controls), 'control guide')}"
            parts.append(f"For comparison, {share} had a clear effect of their own.")
    return " ".join(parts)


def _other_targets(results: Results) -> str:
    status = ranked(results)["status"]
    others = status[~status.isin([HIT, MIX])]
    parts = []
    for name in sorted(others.unique(), key=lambda name: name != NO_EFFECT):
        labels = others.index[others == name]
        opening = "No effect was found for" if name == NO_EFFECT else f"No test ({name}) for"
        parts.append(f"{opening} {len(labels):,}{named(labels)}.")
        if name == FEW_CELLS and results.fitness is not None:
            lost = labels.intersection(results.fitness["perturbation"][results.fitness["status"] == DEPLETED])
            parts += [f"The cells are few because they were depleted for {len(lost):,}{named(lost)}."] * bool(
                len(lost)
            )
        if name == NO_EFFECT and "share_small" in results.hits:
            parts.append(
                f"For these, a log2 fold change of {results.hypothesis.small:g} is typically ruled out in "
                f"{results.hits['share_small'][labels].median():.0%} of the genes."
            )
        if name == NO_EFFECT and results.guides is not None:
            guides = results.guides.guides
            lone = guides["guide"][guides["perturbation"].isin(labels) & (guides["verdict"] == PHENOTYPE)]
            parts += [f"Guides of theirs that had a phenotype by themselves{named(lone)}."] * bool(len(lone))
    return " ".join(parts)


def _mix(results: Results) -> str:
    table = ranked(results)
    only = table.index[(table["status"] == MIX) | (table.get("change") == "mix")]
    both = table.index[table["is_hit"] & (table.get("change") == "both")]
    parts = []
    if len(only):
        parts.append(
            f"{counted(len(only), 'perturbation')} changed the mix of cell types or states, with no change "
            f"found within them{named(only)}."
        )
    if len(both):
        sizes = [f"{target} ({table['mix_share'][target]:.0%} of its response)" for target in both]
        parts.append(
            f"{counted(len(both), 'hit')} also changed the mix of cell types or states{named(sizes, 3)}."
        )
    if results.abundance is not None and (len(moved := changed(results.abundance, results.fdr)) or not parts):
        shares = [
            f"{row.group}{arrow(row.log2_fold_change)} with {row.perturbation}"
            for row in moved.sort_values("pvalue").reset_index().itertuples()
        ]
        if n_tested := results.abundance["pvalue"].count():
            parts.append(
                f"A cell type or state became more or less common in {len(moved):,} of "
                f"{counted(n_tested, 'test')}{named(shares, 3, '; ')}."
            )
    return " ".join(parts)


def _genes(results: Results) -> str:
    moved = changed(results.genes, results.fdr)
    if not (n_tested := results.genes["gene"].nunique()):
        return ""
    if not len(moved):
        return f"No change was found in any of the {counted(n_tested, 'tested gene')}."
    size = moved["log2_fold_change_shrunk"].abs()
    by_gene = size.groupby(moved["gene"], observed=True).agg(["size", "max"])
    leading = named(by_gene.sort_values(["size", "max"], ascending=False).index[:4])
    share = f"{len(by_gene):,} of {counted(n_tested, 'tested gene')} changed"
    if len(moved) == len(by_gene):
        text = f"{share}. Most strongly{leading}."
    else:
        text = f"{share}, with {len(moved):,} changes over all targets. Most often{leading}."
    return text


def _clusters(results: Results) -> str:
    names = cluster_names(results)
    if results.programmes is None or len(results.programmes.clusters) < 2:
        return ""
    groups = [f"{name} ({some(part.index)})" for name, part in names.groupby(names, sort=False)]
    table = ranked(results)
    hits = table.index[table["is_hit"]]
    is_placed = hits.isin(results.programmes.clusters.index)
    alone = hits[is_placed & ~hits.isin(names.index)]
    unplaced = f" Too weak to place{named(hits[~is_placed])}." * (not is_placed.all())
    together = "No two hits act alike."
    if groups:
        together = f"{counted(len(groups), 'cluster')} of hits that act alike{named(groups, 2, '; ')}."
    return together + f" Like no other{named(alone)}." * bool(groups and len(alone)) + unplaced


def _programmes(results: Results) -> str:
    overview = results.overview()
    if overview is None or results.programmes is None or not len(overview):
        return ""
    parts = [
        f"{results.programmes.label(programme)} is {name}" for programme, name in overview["name"].items()
    ]
    n_doubtful = overview["caution"].count()
    doubt = f", of which {n_doubtful:,} in doubt" * bool(n_doubtful)
    return f"{counted(len(parts), 'programme')} of genes that move together{doubt}{named(parts, 2, '; ')}."


def _pathways(results: Results) -> str:
    if results.target_pathways is None:
        return ""
    table = ranked(results)
    best = best_pathways(results).reindex(table.index[table["is_hit"]]).dropna()
    parts = [f"{target} ({pathway})" for target, pathway in best.items()]
    return f"{counted(len(parts), 'hit')} with an enriched gene set{named(parts, 3)}."


def _comparison(results: Results) -> str:
    comparison = results.comparison
    if comparison is None:
        return ""
    shared = comparison.matches[comparison.matches["status"] == "shared"]
    here, there = comparison.correlations.shape
    names = [f"{row.programme_a}{' (reversed)' * (row.correlation < 0)}" for row in shared.itertuples()]
    return (
        f"Programmes shared with the other screen: {len(shared)} of {here} here and {there} there, on "
        f"{comparison.n_genes:,} common genes{named(names)}."
    )


def _guides(results: Results) -> str:
    if results.guides is None:
        return ""
    guides = results.guides.guides[results.guides.guides["verdict"] != CONTROL_GUIDE]
    is_named = (guides["guide"].astype(str) != guides["perturbation"].astype(str)).any()
    subject = counted(len(guides), "guide" if is_named else "perturbation")
    # Guides with no own gene in the data get that verdict only if they show no effect.
    verdicts = guides["verdict"].astype(str).replace(UNMEASURED, f"no effect, and {UNMEASURED}")
    failed = guides["guide"][verdicts == FAILED]
    others = verdicts[~verdicts.isin([PHENOTYPE, FAILED])].value_counts()
    counts = [f"{verdict} ({n:,})" for verdict, n in others.items()]
    return (
        f"{(verdicts == PHENOTYPE).sum():,} of {subject} had a phenotype"
        + f", and {len(failed):,} failed{named(failed, 4)}" * bool(len(failed))
        + f". The others{named(counts, len(counts), '; ')}" * bool(counts)
        + f". Read as {results.guides.modality}."
    )


def _proteins(results: Results) -> str:
    if results.proteins is None:
        return ""
    moved = changed(of_targets(results, results.proteins), results.fdr).sort_values("pvalue")
    parts = [
        f"{row.protein}{arrow(row.log2_fold_change)} by {row.perturbation}" for row in moved.itertuples()
    ]
    return f"{counted(len(parts), 'change')} in a protein{named(parts, 4)}."


def _pairs(results: Results) -> str:
    pairs = results.interactions
    if not (n_tested := pairs["pvalue"].count()):
        return ""
    departing = pairs.index[pairs["status"] == "interaction"]
    share = f"{len(departing):,} of {counted(n_tested, 'tested pair')}"
    return f"{share} departed from the sum of their singles{named(departing)}."


def _groups(results: Results) -> str:
    if results.hits_by_group is None:
        return ""
    table = of_targets(results, results.hits_by_group.reset_index())
    compared = table.dropna(subset="qvalue_differs")
    if not len(compared):
        return f"No perturbation could be compared between the groups of “{results.groupby}”."
    differing = compared[compared["qvalue_differs"] <= results.fdr].sort_values(
        "pvalue_differs", kind="stable"
    )
    parts = [
        f"{target}{_strongest(rows)}"
        for target, rows in differing.groupby("perturbation", sort=False, observed=True)
    ]
    return (
        f"The response differs by “{results.groupby}” for {len(parts):,} of "
        f"{counted(compared['perturbation'].nunique(), 'perturbation')}{named(parts, 3, '; ')}."
    )


def _strongest(rows: pd.DataFrame) -> str:
    hits = rows[rows["status"] == HIT]
    strongest = hits.dropna(subset="strength").nlargest(1, "strength")["group"]
    where = f", strongest in {some(strongest)}" if len(strongest) else ""
    return f" (a hit in {len(hits)} of {rows['pvalue'].count()} groups{where})"


def _doses(results: Results) -> str:
    if results.doses is None:
        return ""
    drugs = results.doses.drugs
    trends = changed(drugs, results.fdr)
    # The curve of pooled groups may fit none of them.
    own = trends[:0] if results.drugs_by_group is None else changed(results.drugs_by_group, results.fdr)
    pooled = trends[~trends["perturbation"].isin(own["perturbation"])]
    parts = [f"{row.perturbation} in {row.group} ({_potency(row)})" for row in own.itertuples()]
    parts += [f"{row.perturbation} ({_potency(row)})" for row in pooled.itertuples()]
    n_drugs = len({*own["perturbation"], *pooled["perturbation"]})
    untested = drugs[drugs["pvalue"].isna()].groupby("status", observed=True)["perturbation"]
    share = f"{n_drugs:,} of {counted(drugs['pvalue'].count(), 'tested drug')}"
    reasons = "".join(f" No test ({status}) for {some(names)}." for status, names in untested)
    return f"Expression followed the dose for {share}{named(parts, 4, '; ')}.{reasons}"


def _potency(drug: Any) -> str:
    if pd.isna(drug.ec50):
        return "the doses do not pin down its EC50"
    unit = "" if pd.isna(drug.dose_unit) else f" {drug.dose_unit}".rstrip()
    ec50, low, high = map(rounded, (drug.ec50, drug.ec50_low, drug.ec50_high))
    return f"EC50 {ec50}{unit}, 95% interval {low} to {high}"


# To add a finding, add a line. An empty text means that these results have nothing to say on the topic.
_TOPICS: list[tuple[str, str, Callable[[Results], str]]] = [
    ("Doses", "doses", _doses),
    ("Hits", "targets", _hits),
    ("Two guides", "guides", _two_guides),
    ("Mix of cells", "mix", _mix),
    ("Shifts", "shifts", _background.shifts),
    ("Other targets", "targets", _other_targets),
    ("Genes", "genes", _genes),
    ("Nearby genes", "cis", _crispr.cis),
    ("Chromosomes", "losses", _crispr.losses),
    ("Fitness", "fitness", _crispr.fitness),
    ("Contrasts", "contrasts", contrasts),
    ("Gene sets", "signatures", signatures),
    ("Replicates", "replicates", replicates),
    ("Over time", "time", times),
    ("In which cells", "groups", _groups),
    ("Where it acts", "where", _background.heterogeneity),
    ("Between groups", "group-interactions", group_interactions),
    ("Pairs", "pairs", _pairs),
    ("Network", "network", _crispr.network),
    ("Clusters", "alike", _clusters),
    ("Programmes", "programmes", _programmes),
    ("Enrichment", "genes", _pathways),
    ("Other screen", "comparison", _comparison),
    ("Proteins", "proteins", _proteins),
    ("Guides", "guides", _guides),
    ("Weak guides", "working", _crispr.working_guides),
    ("Power", "power", _crispr.power),
]
