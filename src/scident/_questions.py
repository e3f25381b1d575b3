"""The stage of a run with the experiment's own questions: contrasts, groups, sets, times and donors."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from typing import Any

import pandas as pd
from anndata import AnnData

from scident import _steps, tl
from scident._effects import Engine
from scident._labels import as_list
from scident._screen import Contrasts
from scident._stats._hypothesis import Hypothesis
from scident._workers import say
from scident.io._gene_sets import GeneSets
from scident.report import Results
from scident.tl._genes import KEPT_FDR, chosen_pairs
from scident.tl._grouped_table import GroupedTable, feature_rows
from scident.tl._hit_rows import hit_rows
from scident.tl._proteins import protein_fault
from scident.tl._question import Question
from scident.tl._replicates import by_replicate
from scident.tl._signatures import as_signatures, matched_sets


class Questions:
    """The arguments of :func:`scident.analyse` with these names, checked before any test is made.

    Attributes
    ----------
    groups
        Those of ``groupby``, if it is given.
    sets, notes
        The gene sets that can be tested, if any are given, and what was left out of them or of the proteins.
    """

    def __init__(
        self,
        adata: AnnData,
        engine: Engine,
        hypothesis: Hypothesis,
        *,
        reference: Hashable | None,
        contrasts: Contrasts | None,
        groupby: str | None,
        reference_group: Hashable | None,
        gene_sets: GeneSets | None,
        pairs: pd.DataFrame | None,
    ):
        self._adata = adata
        self._engine = engine
        self._hypothesis = hypothesis
        self._choice = chosen_pairs(engine, pairs)
        self._contrasts = {} if contrasts is None else Question(adata, engine, contrasts=contrasts).weights
        if (against := Question(adata, engine, reference=reference)).reference is not None:
            self._contrasts |= {f"{name} vs {against.reference}": x for name, x in against.weights.items()}
        # A contrast may share a table with the targets, so it cannot have the name of one.
        if clashes := self._contrasts.keys() & engine.table.index:
            raise ValueError(f"The contrast {min(clashes)!r} has the name of a target. Write it as 'A vs B'.")
        self._long: dict[str, GroupedTable] = {}
        self._groupby = groupby
        self._reference_group = reference_group
        self.groups = Question(adata, engine, groupby=groupby, reference_group=reference_group).groups
        if self.groups is not None:
            self.groups.targets()
        fault = protein_fault(adata, engine.design)
        self._has_proteins = tl.has_proteins(adata) and fault is None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.sets = matched_sets(engine, gene_sets)
        self.notes = [str(warning.message) for warning in caught] + as_list(fault)

    def answered(self, results: Results) -> dict[str, Any]:
        """Return the tables of every question that the design and the arguments ask."""
        cells = self._adata, self._engine
        fdr = results.fdr
        if self._contrasts or self.sets is not None:
            say("Testing contrasts and gene sets")
        tables = self._tables(results)
        found: dict[str, Any] = {
            "contrasts": tables["hits"],
            "contrast_genes": tables["genes"],
            "signatures": tables["signatures"],
            "proteins": tables["proteins"],
        }
        if self.groups is not None:
            say("Testing each group")
            tables = self._tables(results, groupby=self._groupby)
            found |= {f"{name}_by_group": table for name, table in tables.items()}
            found |= self._in_each_group(results, tables["hits"]) if self.groups.have_controls else {}
        if self._reference_group is not None:
            tables = self._tables(results, groupby=self._groupby, reference_group=self._reference_group)
            found["group_interactions"] = tables.pop("hits")
            found |= {f"group_interaction_{name}": table for name, table in tables.items()}
        if self._engine.design.time_key is not None:
            say("Following each response over time")
            found["time_course"] = tl.time_course(*cells, fdr=fdr, **vars(self._hypothesis))
        if self._engine.screen.replicates is not None:
            say("Testing each replicate")
            found["replicates"] = by_replicate(*cells, self._hypothesis, fdr, found=results.genes)
        return found | {"all_by_group": self._long}

    def _tables(self, results: Results, **view: Any) -> dict[str, Any]:
        """Return each kind of table, with the targets' rows and then the contrasts', or ``None``."""
        cells = self._adata, self._engine
        hypothesis = self._hypothesis
        tables: dict[str, list[pd.DataFrame]] = {"hits": [], "genes": [], "signatures": [], "proteins": []}
        for contrasts in [None, *[self._contrasts] * bool(self._contrasts)]:
            question = Question(*cells, contrasts=contrasts, **view)
            # The targets' hits and genes in all cells are the run's main tables.
            if view or contrasts:
                tables["hits"].append(hit_rows(question, hypothesis, results.fdr))
                tables["genes"].append(self._genes(question, results.fdr))
            if self.sets is not None:
                question = question.in_sets(self.sets)
                tables["signatures"].append(as_signatures(feature_rows(question, hypothesis), question))
            if self._has_proteins:
                asked = {"contrasts": contrasts, **view, **vars(hypothesis)}
                tables["proteins"].append(tl.proteins(*cells, **asked))
        return {name: _stacked(parts, self._engine.design.control[0]) for name, parts in tables.items()}

    def _genes(self, question: Question, fdr: float) -> pd.DataFrame:
        """Return the table of genes. The targets' by group is shortened if it is long, and kept to write."""
        if not question.is_plain:
            return feature_rows(question, self._hypothesis)
        table = GroupedTable(question, self._hypothesis, self._choice)
        if len(table) <= _steps.MAX_GENE_ROWS:
            return table.whole()
        self._long["genes_by_group" if question.reference_group is None else "group_interaction_genes"] = (
            table
        )
        return table.shortened(max(fdr, KEPT_FDR))

    def _in_each_group(self, results: Results, hits: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Return the tables by group that need each group's own controls."""
        cells = self._adata, self._engine
        options: dict[str, Any] = {"groupby": self._groupby, "fdr": results.fdr}
        hits = hits.loc[hits.index.isin(self._engine.table.index, level=0), ["status", "n_cells"]]
        responders = tl.responders(*cells, groupby=self._groupby, hits=hits, key_added=None)
        found = {"responders_by_group": responders.targets}
        if results.interactions["pvalue"].count():
            found["interactions_by_group"] = tl.interactions(*cells, **options)
        if results.guides is not None:
            found["guides_by_group"] = tl.guides(*cells, modality=results.guides.modality, **options).guides
        return found


def _stacked(tables: list[pd.DataFrame], control: str) -> pd.DataFrame | None:
    if len(tables) < 2:
        return next(iter(tables), None)
    tables = [tables[0].assign(reference=control), tables[1]]
    table = pd.concat(
        [x.dropna(axis=1, how="all") for x in tables], ignore_index=not any(tables[0].index.names)
    )
    return table.reindex(columns=tables[0].columns.union(tables[1].columns, sort=False))
