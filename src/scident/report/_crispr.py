"""The findings of a CRISPR screen's own questions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from scident._keys import DEPLETED, ELEMENT, ENRICHED, LOST

from ._targets import changed
from ._wording import arrow, counted, named

if TYPE_CHECKING:
    from ._results import Results

_WAYS = {"less": " for a fall", "greater": " for a rise", "two-sided": ""}


def cis(results: Results) -> str:
    """Say which elements changed a gene near them, and which guides reached past their own gene."""
    if results.cis is None:
        return ""
    parts = []
    pairs = results.cis.pairs[results.cis.pairs["kind"] == ELEMENT]
    if n_tested := pairs["pvalue"].count():
        links = [
            f"{row.perturbation} ({row.gene}{arrow(row.log2_fold_change)}, "
            f"{abs(row.distance) / 1000:,.0f} kb away)"
            for row in changed(pairs, results.fdr).itertuples()
        ]
        parts.append(
            f"Of {counted(n_tested, 'pair')} of an element and a gene near it, tested"
            f"{_WAYS[results.cis.alternative]}, {len(links):,} showed a change{named(links, 4, '; ')}."
        )
    if results.guides is not None and results.guides.targets["neighbour_qvalue"].count():
        moved = [
            f"{row.Index} ({row.neighbour}{arrow(row.neighbour_log2_fold_change)})"
            for row in results.guides.targets.dropna(subset="neighbour").itertuples()
        ]
        caveat = " That is no phenotype, and their other effects may be the neighbour's." * bool(moved)
        parts.append(
            f"{counted(len(moved), 'targeted gene')} moved a neighbouring gene too{named(moved, 4)}.{caveat}"
        )
    if unplaced := results.cis.unplaced:
        parts.append(f"No place on the genome is known for {len(unplaced):,}{named(unplaced, 4)}.")
    return " ".join(parts)


def losses(results: Results) -> str:
    """Say which targets' cells lost a part of the cut chromosome."""
    if results.chromosome_loss is None or not (n_tested := results.chromosome_loss["pvalue"].count()):
        return ""
    rows = results.chromosome_loss[results.chromosome_loss["status"] == LOST].itertuples()
    parts = [
        f"{row.perturbation} ({row.chromosome}, in about {row.share_lost:.0%} of its cells)" for row in rows
    ]
    return (
        f"{len(parts):,} of {counted(n_tested, 'tested target')} seem to have lost part of their chromosome"
        f"{named(parts, 4, '; ')}."
    ) + " That fall counts in no phenotype or programme." * bool(parts)


def fitness(results: Results) -> str:
    """Say which targets' cells became rarer, or more common."""
    if results.fitness is None:
        return ""
    sentences = []
    for start, rows in results.fitness.groupby("against", sort=False):
        found = {
            status: [
                f"{row.perturbation} ({counted(row.n_cells, 'cell')}, for {row.n_expected:,.0f} expected)"
                for row in rows[rows["status"] == status].itertuples()
            ]
            for status in (DEPLETED, ENRICHED)
        }
        sentences.append(
            f"Against {'the library' if start == 'library' else start}, {len(found[DEPLETED]):,} of "
            f"{counted(len(rows), 'target')} were depleted{named(found[DEPLETED], 3, '; ')}."
        )
        if risen := found[ENRICHED]:
            sentences.append(f"Enriched{named(risen, 3, '; ')}.")
        if (rows["unit"] == "cell").any():
            sentences.append("No guides are named, so a drift in a guide's numbers counts as an effect.")
    return " ".join(sentences)


def working_guides(results: Results) -> str:
    """Say what leaving out weak guides brings."""
    if results.working_guides is None:
        return ""
    targets = results.working_guides.targets.dropna(subset="left_out")
    if not len(targets):
        return ""
    return (
        f"{counted(len(targets), 'target')} had a guide with under half the effect of the others"
        f"{named(targets.index)}. Their changed genes number "
        f"{targets['n_genes_working'].sum():,} without those guides, and {targets['n_genes'].sum():,} with."
    )


def network(results: Results) -> str:
    """Say which targets change the most other targets' genes."""
    if results.network is None or not len(results.network):
        return ""
    hubs = [f"{name} ({n:,})" for name, n in results.network["regulator"].value_counts().items()]
    text = f"{counted(len(results.network), 'effect')} of a target on another target's gene, direct or not."
    return f"{text} From{named(hubs)}."


def power(results: Results) -> str:
    """Say how small an effect the run could have found."""
    return "" if results.power is None else results.power.reach()
