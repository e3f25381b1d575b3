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
from scident.tl._feature_rows import chosen
from scident.tl._genes import KEPT_FDR, chosen_pairs
from scident.tl._grouped_table import GroupedTable, feature_rows
from scident.tl._hit_rows import hit_rows
from scident.tl._proteins import protein_fault
from scident.tl._question import Question
from scident.tl._replicates import by_replicate
from scident.tl._signatures import as_signatures, matched_sets
from scident.tl._stacked_tables import StackedTables, stacked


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
        questions = self._questions()
        tables = self._tables(results, questions)
        found: dict[str, Any] = {
            "contrasts": tables["hits"],
            "contrast_genes": feature_rows(questions[1], self._hypothesis) if self._contrasts else None,
            "signatures": tables["signatures"],
            "proteins": tables["proteins"],
        }
        long = {}
        if self.groups is not None:
            say("Testing each group")
            tables = self._in_groups(results)
            long["genes_by_group"] = tables.pop("all_genes")
            found |= {f"{name}_by_group": table for name, table in tables.items()}
            found |= self._in_each_group(results, tables["hits"]) if self.groups.have_controls else {}
        if self._reference_group is not None:
            tables = self._in_groups(results, self._reference_group)
            long["group_interaction_genes"] = tables.pop("all_genes")
            found["group_interactions"] = tables.pop("hits")
            found |= {f"group_interaction_{name}": table for name, table in tables.items()}
        found["all_by_group"] = {name: rows for name, rows in long.items() if rows is not None}
        if self._engine.design.time_key is not None:
            say("Following each response over time")
            found["time_course"] = tl.time_course(*cells, fdr=fdr, **vars(self._hypothesis))
        if self._engine.screen.replicates is not None:
            say("Testing each replicate")
            found["replicates"] = by_replicate(*cells, self._hypothesis, fdr, found=results.genes)
        return found

    def _questions(self, **view: Any) -> list[Question]:
        """Return the question of the targets and, if there are any, that of the contrasts."""
        asked = [None, *[self._contrasts] * bool(self._contrasts)]
        return [Question(self._adata, self._engine, contrasts=contrasts, **view) for contrasts in asked]

    def _tables(self, results: Results, questions: list[Question]) -> dict[str, Any]:
        """Return the hits, gene sets and proteins, with the targets' rows and then the contrasts'."""
        hypothesis = self._hypothesis
        tables: dict[str, list[pd.DataFrame]] = {"hits": [], "signatures": [], "proteins": []}
        for question in questions:
            # The targets' hits in all cells are the run's main table.
            if question.groups is not None or not question.is_plain:
                tables["hits"].append(hit_rows(question, hypothesis, results.fdr))
            if self.sets is not None:
                of_sets = question.in_sets(self.sets)
                tables["signatures"].append(as_signatures(feature_rows(of_sets, hypothesis), of_sets))
            if self._has_proteins:
                asked: dict[str, Any] = {
                    "contrasts": None if question.is_plain else self._contrasts,
                    "groupby": question.groups and question.groups.key,
                    "reference_group": question.reference_group,
                }
                tables["proteins"].append(tl.proteins(self._adata, self._engine, **asked, **vars(hypothesis)))
        return {name: stacked(parts, self._engine.design.control[0]) for name, parts in tables.items()}

    def _in_groups(self, results: Results, reference_group: Hashable | None = None) -> dict[str, Any]:
        """Return the tables by group. If the ``genes`` are shortened, ``all_genes`` stands for every row."""
        view: dict[str, Any] = {"groupby": self._groupby, "reference_group": reference_group}
        parts = [
            GroupedTable(question, self._hypothesis, self._choice if question.is_plain else chosen())
            for question in self._questions(**view)
        ]
        genes = StackedTables(parts, self._engine.design.control[0])
        is_long = len(genes) > _steps.MAX_GENE_ROWS
        return self._tables(results, [x.question for x in parts]) | {
            "genes": genes.shortened(max(results.fdr, KEPT_FDR)) if is_long else genes.whole(),
            "all_genes": genes if is_long else None,
        }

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
