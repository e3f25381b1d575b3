"""A screen's results, and what they say in words."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd
from anndata import AnnData
from scipy import stats

from scident._frame import Frame
from scident._keys import CONTROL_GUIDE, HIT, MIN_SEPARATION
from scident.io import backing_files
from scident.pp import GuideAssignment
from scident.tl import Audit, Comparison, Guides, Programmes, Responders
from scident.tl._programme_result import with_arrows

from ._folder import claim
from ._outputs import OUTPUTS, writers

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

_LEVEL = 0.05
_ALARM = 0.01
_NAMED_PROGRAMMES = 5


@dataclass(frozen=True, repr=False)
class Results:
    """What :func:`scident.analyse` found. Print it to read the findings.

    You can also make one from a trained model, and what the functions of :mod:`scident.tl` with these names
    returned for it.

    Attributes
    ----------
    model, trust, scores
        The model and what is read from it; ``None`` if none was trained. The scores are ``tl.evaluate``'s.
    programmes
        With or without a model; ``None`` if the screen has too few controls for a frame.
    programme_pathways, target_pathways
        What ``tl.enrichment`` returns for the programmes and for the genes, if gene sets were given.
    comparison
        What ``tl.compare_programmes`` returns, with this screen as ``a``, if another was given.
    fdr
        The rate that the hits were called at. It is applied to the genes too.
    self_check, guides, proteins
        What the functions of these names return; ``None`` where the screen has no guides or proteins.
    groupby
        The column of ``obs`` with each cell's group, such as its cell type, if one was named.
    hits_by_group, genes_by_group, responders_by_group, activities_by_group
        What ``tl.hits``, ``tl.genes``, ``tl.responders`` (its ``targets``) and ``tl.programmes`` (its
        ``activities``) return with ``groupby``.
    abundance
        What ``tl.abundance`` returns: whether a perturbation changes the share of each kind of cell.
    doses
        What ``tl.dose_response`` returns, if the design has doses.
    assignment
        What :func:`scident.pp.assign_guides` found, if the guides were called.
    adata
        The cells, with the embeddings and the analyses' slots.
    settings
        What the page records beside the model's settings.
    """

    model: MOCOcVAE | None
    audit: Audit
    hits: pd.DataFrame
    genes: pd.DataFrame
    responders: Responders
    programmes: Programmes | None
    interactions: pd.DataFrame
    trust: pd.DataFrame | None
    fdr: float = 0.05
    _: KW_ONLY
    self_check: pd.DataFrame | None = None
    guides: Guides | None = None
    proteins: pd.DataFrame | None = None
    scores: pd.DataFrame | None = None
    programme_pathways: pd.DataFrame | None = None
    target_pathways: pd.DataFrame | None = None
    comparison: Comparison | None = None
    groupby: str | None = None
    hits_by_group: pd.DataFrame | None = None
    genes_by_group: pd.DataFrame | None = None
    responders_by_group: pd.DataFrame | None = None
    activities_by_group: pd.DataFrame | None = None
    abundance: pd.DataFrame | None = None
    doses: Any = None
    assignment: GuideAssignment | None = None
    adata: AnnData | None = None
    settings: Mapping[str, object] = field(default_factory=dict)

    def write(
        self, folder: str | os.PathLike[str], *, overwrite: bool = False, title: str = "a screen"
    ) -> None:
        """Write the files of ``scident run``: the page, the tables, the annotated cells and the model.

        If one file cannot be written, the others still are, and an :class:`OSError` then names it.

        Parameters
        ----------
        folder
            Where to write.
        overwrite
            Replace earlier results. A file that scident did not write, one that was edited since, and one
            from which the counts are being read are never replaced.
        title
            The screen's name, for the page.
        """
        inputs = [] if self.adata is None else backing_files(self.adata)
        with claim(folder, OUTPUTS, overwrite=overwrite, inputs=inputs) as claimed:
            claimed.write(writers(self, title))

    @property
    def frame(self) -> Frame | None:
        """The model's frame or, with no model, that of the programmes."""
        owner = self.programmes if self.model is None else self.model
        return None if owner is None else owner.frame

    def overview(self) -> pd.DataFrame | None:
        """Return one row per programme, with its name and its leading targets."""
        found = self.programmes
        return None if found is None else found.overview(self.programme_pathways, fdr=self.fdr)

    def targets(self) -> pd.DataFrame:
        """Return one row per target, largest hit first, with its genes, pathway, responders and cluster."""
        table = self.hits[self.hits["status"] != CONTROL_GUIDE]
        table = table.assign(is_hit=table["status"] == HIT).sort_values(["is_hit", "effect"], ascending=False)
        moved = self.genes[self.genes["qvalue"] <= self.fdr].astype({"perturbation": str, "gene": str})
        top = moved.groupby("perturbation").head(4)
        arrows = top["gene"] + top["score"].gt(0).map({True: "↑", False: "↓"}).astype(str)
        response = self.responders.targets
        return table.assign(
            n_genes=moved["perturbation"].value_counts().reindex(table.index, fill_value=0),
            leading=arrows.groupby(top["perturbation"]).agg(" ".join),
            pathway=_best_pathways(self.target_pathways, self.fdr),
            efficiency=response["efficiency"].where(response["separation"] >= MIN_SEPARATION),
            cluster=float("nan") if self.programmes is None else self.programmes.clusters,
        )

    def findings(self) -> list[str]:
        """Return the main results, a sentence each."""
        table = self.targets()
        found = table[table["is_hit"]]
        n_tested = table["pvalue"].count()
        lines = [
            f"{len(found):,} of {n_tested:,} tested perturbations changed expression, at a false discovery "
            f"rate of {100 * self.fdr:g}%."
        ]
        if len(found):
            lines.append(f"The largest effect{'s' * (len(found) > 1)}: {some(found.index)}.")
        if self.programmes is not None:
            lines += _cluster_findings(self.programmes.clusters, found.index)
        if (overview := self.overview()) is not None:
            lines += _programme_findings(overview)
        if self.target_pathways is not None:
            named = found["pathway"].dropna()
            pathways = pd.Index([f"{target} ({pathway})" for target, pathway in named.items()])
            lines.append(
                f"Hits with an enriched gene set: {len(named):,}{': ' * bool(len(named))}{some(pathways, 3)}."
            )
        if self.comparison is not None:
            lines.append(_comparison_finding(self.comparison))
        if self.guides is not None:
            lines.append(str(self.guides))
        if self.proteins is not None:
            lines.append(_protein_finding(self.proteins, self.fdr))
        if n_pairs := self.interactions["pvalue"].count():
            departing = self.interactions.index[self.interactions["status"] == "interaction"]
            names = f": {some(departing)}" if len(departing) else ""
            lines.append(f"{len(departing)} of {n_pairs} pairs depart from the sum of their singles{names}.")
        if n_untested := len(table) - n_tested:
            reasons = ", ".join(table["status"][table["pvalue"].isna()].unique())
            lines.append(f"Not tested: {n_untested:,} ({reasons}).")
        if self.self_check is not None:
            lines.append(_self_check_finding(self.self_check, self.fdr))
        return lines

    def cautions(self) -> list[str]:
        """Return the reasons to doubt them, a sentence each."""
        lines = list(self.audit.concerns)
        if self.model is not None:
            fit = self.model.report()
            lines += fit.concerns()
            if not fit.converged:
                lines.append(
                    "Training stopped before it converged, so the programmes and clusters may change."
                )
        if self.programmes is not None and self.programmes.frame and self.programmes.frame.within_kinds:
            lines.append(
                "Controls and perturbed cells hold different mixes of cell types or states. Programmes "
                "compare cells of one kind, but hits and genes also count the change of mix."
            )
        if self.trust is not None:
            lines += [
                f"The {row.block} block shows {row.column!r}, which explains {row.variance:.0%} of it."
                for row in self.trust[self.trust["status"] == "leak"].itertuples()
            ]
        if self.self_check is not None:
            lines += _self_check_cautions(self.self_check, self.fdr)
        if self.guides is not None:
            lines += self.guides.cautions
            flagged = self.guides.guides[self.guides.guides["verdict"] != CONTROL_GUIDE].groupby("flag")[
                "guide"
            ]
            lines += [f"Guides flagged “{flag}”: {some(pd.Index(names))}." for flag, names in flagged]
        if (self.genes["unit"] == "cell").any():
            lines.append(
                "There are no replicates and under three control guides, so effects are judged against the "
                "noise between cells alone. Whatever else differs between the samples counts as an effect."
            )
        return lines

    def summary(self) -> str:
        """Return the findings, the cautions and, with a model, its report, identifiability and scores."""
        parts: list[object] = ["\n".join(self.findings())]
        if cautions := self.cautions():
            parts.append("\n".join(["Read with care:", *cautions]))
        if self.model is None:
            parts.append("No model was trained, so there are no embeddings or scores.")
        else:
            parts += [self.model.report(), self.model.identifiability()]
        if self.scores is not None:
            table = self.scores.to_string(index=False, float_format="{:.3f}".format, na_rep="")
            parts.append(f"Scores on held-out cells:\n{table}")
        return "\n\n".join(map(str, parts)) + "\n"

    def __repr__(self) -> str:
        return "\n".join(self.findings())


def _best_pathways(table: pd.DataFrame | None, fdr: float) -> pd.Series:
    if table is None:
        return pd.Series(dtype=object)
    best = table[table["qvalue"] <= fdr].sort_values("pvalue", kind="stable").drop_duplicates("perturbation")
    labels = [with_arrows([row.pathway], [row.list == "up"]) for row in best.itertuples()]
    return pd.Series(labels, best["perturbation"], object)


def _cluster_findings(clusters: pd.Series, hits: pd.Index) -> list[str]:
    together = [part.index for _, part in clusters.groupby(clusters) if len(part) > 1]
    return [f"These act alike: {some(hits.intersection(labels, sort=False))}." for labels in together[:3]]


def _programme_findings(overview: pd.DataFrame) -> list[str]:
    shown = overview.head(_NAMED_PROGRAMMES)
    rest = f" The first {len(shown)} follow." * (len(shown) < len(overview))
    return [f"Gene programmes: {len(overview)}.{rest}"] + [
        f"{row.Index} is {row.name}, with {row.n_genes:,} gene{'s' * (row.n_genes != 1)}"
        f"{', switched by ' * bool(row.targets)}{row.targets}."
        for row in shown.itertuples()
    ]


def _comparison_finding(comparison: Comparison) -> str:
    shared = comparison.matches[comparison.matches["status"] == "shared"]
    here, there = comparison.correlations.shape
    names = pd.Index(
        [f"{row.programme_a}{' (reversed)' * (row.correlation < 0)}" for row in shared.itertuples()]
    )
    return (
        f"Programmes shared with the other screen: {len(shared)} of {here} here and {there} there, on "
        f"{comparison.n_genes:,} common genes{': ' * bool(len(shared))}{some(names)}."
    )


def _protein_finding(proteins: pd.DataFrame, fdr: float) -> str:
    moved = proteins[proteins["qvalue_screen"] <= fdr].sort_values("pvalue")
    arrows = moved["log2_fold_change"].gt(0).map({True: "↑", False: "↓"}).astype(str)
    changes = pd.Index(moved["protein"].astype(str) + arrows + " by " + moved["perturbation"].astype(str))
    return f"Protein changes: {len(changes):,}{': ' * bool(len(changes))}{some(changes, 4)}."


def _self_check_finding(check: pd.DataFrame, fdr: float) -> str:
    if not len(check):
        return "Self-check: there are too few controls to test some of them against the others."
    kind = "control guides" if (check["kind"] == CONTROL_GUIDE).all() else "sets of split controls"
    n_hits, n_with_genes = _false_calls(check)
    return (
        f"Self-check: {len(check):,} {kind} were tested as targets are. {n_hits:,} had a hit p-value under "
        f"0.05 (chance gives {_LEVEL * len(check):.1f}), and {n_with_genes:,} had a gene called (chance "
        f"gives up to {fdr * len(check):.1f}). Of their gene tests, {check['share_under_0.05'].mean():.1%} "
        "had p under 0.05."
    )


def _false_calls(check: pd.DataFrame) -> tuple[int, int]:
    return (check["pvalue"] < _LEVEL).sum(), (check["n_genes_called"] > 0).sum()


def _self_check_cautions(check: pd.DataFrame, fdr: float) -> list[str]:
    lines = []
    if check["excluded"].any():
        lines.append(
            "Control guides with an effect of their own, which do not count as controls: "
            f"{some(check.index[check['excluded']])}."
        )
    kept = check[~check["excluded"].astype(bool)]
    calls = zip(_false_calls(kept), (_LEVEL, fdr), strict=True)
    if any(stats.binom.sf(n - 1, len(kept), rate) < _ALARM for n, rate in calls):
        lines.append(
            "The self-check made more false calls than chance allows, so the real error rate is above the "
            "stated one. Look for a lane, a sample or a covariate that the design does not name."
        )
    return lines


def some(names: pd.Index, limit: int = 6) -> str:
    """List the first few names.

    >>> some(pd.Index(["a", "b", "c"]), 2)
    'a, b and 1 more'
    """
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
