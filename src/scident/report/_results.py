"""A screen's results, and what they say in words."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

from scident._keys import CONTROL_GUIDE, HIT, MIN_SEPARATION
from scident.model import MOCOcVAE
from scident.tl import Audit, Programmes, Responders

_LEVEL = 0.05


@dataclass(frozen=True)
class Results:
    """A trained model, and what the functions of :mod:`scident.tl` with these names returned for it.

    ``fdr`` is the rate that the hits were called at, and is applied to the genes too.
    """

    model: MOCOcVAE
    audit: Audit
    hits: pd.DataFrame
    genes: pd.DataFrame
    responders: Responders
    programmes: Programmes
    interactions: pd.DataFrame
    trust: pd.DataFrame
    fdr: float = 0.05

    def targets(self) -> pd.DataFrame:
        """Return one row per target, from the largest hit, with its genes, responders and cluster."""
        table = self.hits[self.hits["status"] != CONTROL_GUIDE]
        table = table.assign(is_hit=table["status"] == HIT).sort_values(["is_hit", "effect"], ascending=False)
        moved = self.genes[self.genes["qvalue"] <= self.fdr].astype({"perturbation": str, "gene": str})
        top = moved.groupby("perturbation").head(4)
        arrows = top["gene"] + top["score"].gt(0).map({True: "↑", False: "↓"}).astype(str)
        response = self.responders.targets
        return table.assign(
            n_genes=moved["perturbation"].value_counts().reindex(table.index, fill_value=0),
            leading=arrows.groupby(top["perturbation"]).agg(" ".join),
            efficiency=response["efficiency"].where(response["separation"] >= MIN_SEPARATION),
            cluster=self.programmes.clusters,
        )

    def findings(self) -> list[str]:
        """Return the main results, a sentence each."""
        table = self.targets()
        found, n_tested = table[table["is_hit"]], table["pvalue"].count()
        lines = [
            f"{len(found):,} of {n_tested:,} tested perturbations changed expression, at a false discovery "
            f"rate of {100 * self.fdr:g}%."
        ]
        if len(found):
            lines.append(f"The largest effect{'s' * (len(found) > 1)}: {some(found.index)}.")
        clusters = self.programmes.clusters
        together = [part.index for _, part in clusters.groupby(clusters) if len(part) > 1]
        lines += [
            f"These act alike: {some(found.index.intersection(labels, sort=False))}."
            for labels in together[:3]
        ]
        sets = self.programmes.gene_sets()
        for name in self.programmes.targets.columns[:1]:
            verbs = {f"{name}_up": "raises", f"{name}_down": "lowers"}
            sides = [(verbs[key], genes) for key, genes in sets.items() if key in verbs]
            moves = " and ".join(f"{verb} {', '.join(genes[:4])}" for verb, genes in sides)
            lines.append(f"Gene programmes: {self.programmes.targets.shape[1]}. The first {moves}.")
        if n_pairs := self.interactions["pvalue"].count():
            departing = self.interactions.index[self.interactions["status"] == "interaction"]
            names = f": {some(departing)}" if len(departing) else ""
            lines.append(f"{len(departing)} of {n_pairs} pairs depart from the sum of their singles{names}.")
        if n_untested := len(table) - n_tested:
            lines.append(f"Not tested, for lack of cells or of matched controls: {n_untested:,}.")
        return lines

    def cautions(self) -> list[str]:
        """Return the reasons to doubt them, a sentence each."""
        fit = self.model.report()
        lines = [*self.audit.concerns, *fit.concerns()]
        if not fit.converged:
            lines.append("Training stopped before it converged, so the programmes and clusters may change.")
        for row in self.trust[self.trust["status"] == "leak"].itertuples():
            lines.append(
                f"The {row.block} block shows {row.column!r}, which explains {row.variance:.0%} of it."
            )
        guides = self.hits["pvalue"][self.hits["status"] == CONTROL_GUIDE]
        if len(odd := guides.index[guides * len(guides) < _LEVEL]):
            lines.append(f"Control guides that differ from the other controls: {some(odd)}.")
        if len(guides) < 3:
            lines.append(
                "There are under three control guides or labels, so hits are judged against the noise "
                "between cells alone. Anything else that differs between the samples counts as an effect."
            )
        return lines


def some(names: pd.Index, limit: int = 6) -> str:
    """List the first few names.

    >>> some(pd.Index(["a", "b", "c"]), 2)
    'a, b and 1 more'
    """
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
