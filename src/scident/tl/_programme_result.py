"""A screen's programmes as tables, and their names."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

import pandas as pd

from scident._files import new_file
from scident._frame import MIN_ERRORS, MIN_SHARE, SURE, Frame
from scident._keys import with_caution

_NAMING_GENES = 3
_LEADING_TARGETS = 6


@dataclass(frozen=True)
class Programmes:
    """A screen's gene programmes: sets of genes that perturbations move together.

    Start with :meth:`overview`. A gene's *weight* times a target's *activity* is that target's log2 fold
    change in the gene. An activity of 1 is about that of the strongest target, in every table.

    Attributes
    ----------
    genes
        A row for each ``programme`` and ``gene``, the strongest first.

        ``weight``, ``probability``
            The gene's log2 fold change at an activity of 1, and the probability that it moves in that
            direction. From 0.9, the gene is called sure. Both need a ``frame``.
        ``log2_fold_change``, ``score``
            The gene's change at an activity of 1, in log2 and in the gene's standard deviations.
        ``list``
            ``up`` or ``down`` for the leading genes, and NaN for the others.
    targets
        Targets by programmes: their activities in all cells together. It has NaN where ``activities`` has.
    clusters
        A number that hits with a similar response share, from 1 for the largest cluster. Similar hits are
        next to each other. A hit with no clear direction is left out.
    activities
        For each ``perturbation`` and ``programme``: the ``activity``, which is about 1 for the strongest
        target, its ``standard_error``, and its 95% interval from ``activity_low`` to ``activity_high``. They
        are NaN for a target that was not tested. An activity whose standard error is 1 or more is NaN too.
    frame
        The programmes as a set of axes, to save, to compare or to train a model on. If the programmes were
        read from a model that has no frame, this and ``activities`` are ``None``.
    cluster_names
        For each hit in a cluster of several, the cluster's name in figures and in the report. It is named for
        its hit with the largest effect, as in ``STAT1-like``. The hits are listed from the largest.
    cautions
        For each programme that is in doubt, the reason: it ``does not repeat`` when each half of the cells is
        analysed by itself, or its axis is ``not identified`` in the model. The tables have it as ``caution``.
    cells
        Cells by programmes: each cell's activity, which is noisy, or NaN for a cell with no label.
    """

    genes: pd.DataFrame
    targets: pd.DataFrame
    clusters: pd.Series
    activities: pd.DataFrame | None = None
    frame: Frame | None = None
    cluster_names: pd.Series = field(default_factory=lambda: pd.Series(dtype=object))
    cautions: pd.Series = field(default_factory=lambda: pd.Series(dtype=object))
    cells: pd.DataFrame | None = None

    def label(self, programme: str) -> str:
        """Return a programme's name, with its caution if it has one."""
        return with_caution(programme, self.cautions.get(programme))

    def marked(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a table that has a column ``programme``, with each one's ``caution``."""
        return table.assign(caution=self.cautions.reindex(table["programme"]).to_numpy())

    def gene_sets(self, *, symbols: bool = False) -> dict[str, list[str]]:
        """Return each programme's up and down genes, as lists with names such as ``salient_1_up``.

        Genes are named as in ``var_names``, which suits ``sc.tl.score_genes``. With ``symbols``, they are
        named by their symbols.
        """
        column = "gene" if symbols or "gene_id" not in self.genes else "gene_id"
        groups = self.genes.groupby(["programme", "list"], sort=False, observed=True)[column]
        return {f"{programme}_{side}": names.tolist() for (programme, side), names in groups}

    def write_gmt(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write each programme's up and down genes as a GMT file, for enrichment tools."""
        rows = (
            [name, with_caution("scident", self.cautions.get(name.rpartition("_")[0])), *genes]
            for name, genes in self.gene_sets(symbols=True).items()
        )
        text = "".join("\t".join(" ".join(field.split()) for field in row) + "\n" for row in rows)
        with new_file(path, overwrite) as file:
            file.write_text(text, encoding="utf-8")

    def overview(self, enrichment: pd.DataFrame | None = None, *, fdr: float = 0.05) -> pd.DataFrame:
        """Name each programme, and say which targets switch it.

        Parameters
        ----------
        enrichment
            What :func:`enrichment` returned for these programmes, to name them for their pathways too.
        fdr
            A programme's best gene set names it if its ``qvalue`` is at most this.

        Returns
        -------
        A row for each programme, with its ``name``; the ``gene_set`` in that name and its ``qvalue``;
        ``n_genes``, which counts the sure genes, or the listed ones of a decoded programme; and the leading
        ``targets``, of which one that reverses the programme is marked so; and any ``caution``.
        """
        names = self.targets.columns
        listed = self.genes.dropna(subset="list")
        members = listed if self.frame is None else self.genes[self.genes["probability"] >= SURE]
        best = pd.DataFrame(columns=["pathway", "list", "gene_set", "qvalue"])
        if enrichment is not None:
            if "programme" not in enrichment:
                raise ValueError(
                    "enrichment is not that of programmes. Pass tl.enrichment(programmes, sets)."
                )
            significant = enrichment[enrichment["qvalue"] <= fdr].sort_values("pvalue", kind="stable")
            best = significant.drop_duplicates("programme").set_index("programme")
        labels = []
        for name in names:
            top = listed[listed["programme"] == name].head(_NAMING_GENES)
            label = with_arrows(top["gene"], top["list"] == "up") or "no sure gene"
            if name in best.index:
                label = f"{with_arrows([best['pathway'][name]], [best['list'][name] == 'up'])} ({label})"
            labels.append(label)
        columns = {
            "name": labels,
            "gene_set": best["gene_set"].reindex(names),
            "qvalue": best["qvalue"].reindex(names).astype(float),
            "n_genes": members["programme"].value_counts().reindex(names, fill_value=0),
            "targets": [self._leading_targets(name) for name in names],
            "caution": self.cautions.reindex(names),
        }
        return pd.DataFrame(columns, names)

    def _leading_targets(self, programme: str) -> str:
        values = self.targets[programme][self.clusters.index]
        if self.activities is not None:
            rows = self.activities[self.activities["programme"] == programme].set_index("perturbation")
            values = rows["activity"][rows["activity"].abs() > MIN_ERRORS * rows["standard_error"]]
        values = values[values.abs() >= MIN_SHARE * values.abs().max()].sort_values(key=abs, ascending=False)
        values = values[~values.index.duplicated()]  # a target has a row for each group
        words = [f"{target}{' (reversed)' * (value < 0)}" for target, value in values.items()]
        n_more = len(words) - _LEADING_TARGETS
        return ", ".join(words[:_LEADING_TARGETS]) + f" and {n_more:,} more" * (n_more > 0)


def with_arrows(names: Iterable[str], rises: Iterable[bool]) -> str:
    """Mark what rises and what falls.

    >>> with_arrows(["ISG15", "IL8"], [True, False])
    'ISG15↑ IL8↓'
    """
    return " ".join(f"{name}{'↑' if up else '↓'}" for name, up in zip(names, rises, strict=True))
