"""The stage of a run with a CRISPR screen's own questions, and with the power of any experiment."""

from __future__ import annotations

from typing import Any

from anndata import AnnData

from scident import tl
from scident._effects import Engine
from scident._keys import NO_EFFECT
from scident._notes import add_notes
from scident._places import places_in
from scident._screen import cis_table
from scident._workers import say
from scident.report import Results
from scident.tl._fitness import fitness_table
from scident.tl._guides import Modality
from scident.tl._power import Planner


class CrisprQuestions:
    """What the genome, the library and the guides allow. Their tables are checked before any test is made."""

    def __init__(self, adata: AnnData, engine: Engine, modality: Modality | None, distance: int, fdr: float):
        self._distance = distance
        self._adata = adata
        self._engine = engine
        self._modality = modality
        screen = engine.screen
        if screen.aims.genome is not None:
            cis_table(screen.aims, screen.targets, distance)
            if places_in(screen.targets.to_series())["start"].count():
                add_notes(adata, "Coordinates in the targets' names were taken to be of the genome's build.")
        # In wells, the experimenter chose how many cells each label has.
        is_pooled = screen.replicates is None or screen.replicates.paired
        is_screen = is_pooled and screen.design.dose_key is None and screen.has_guides
        self._fitness = fitness_table(adata, screen, fdr, with_times=is_screen)

    def answered(self, results: Results) -> dict[str, Any]:
        """Return their tables."""
        adata, engine = cells = self._adata, self._engine
        hypothesis = results.hypothesis
        found: dict[str, Any] = {"fitness": self._fitness}
        options: dict[str, Any] = {"min_effect": results.min_effect, "fdr": results.fdr}
        if engine.screen.aims.genome is not None:
            say("Testing the genes near each target")
            alternative = None if results.alternative == "two-sided" else results.alternative
            found["cis"] = tl.cis(
                *cells, distance=self._distance, modality=self._modality, alternative=alternative, **options
            )
            found["chromosome_loss"] = tl.chromosome_loss(*cells, fdr=results.fdr)
        if results.guides is not None:
            options["modality"] = results.guides.modality
            if engine.screen.own_genes.nnz and len(engine.table) > 1 and engine.tested.any():
                found["network"] = tl.network(*cells, **options)
            if (results.guides.targets["n_guides"] > 1).any():
                options |= {"alternative": results.alternative, "only_changed": True}
                found["working_guides"] = tl.working_guides(*cells, **options)
        if engine.tested.any():
            planner = Planner(adata, engine, None, hypothesis, results.fdr)
            change = (1 + results.min_effect) * (1 if results.alternative == "greater" else -1)
            # What a target with no hit could have shown is a gene that makes it one.
            size = planner.size(alone=bool((results.hits["status"] == NO_EFFECT).any()))
            found["power"] = planner.planned(size, change)
        return found
