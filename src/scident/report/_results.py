"""A screen's results."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from anndata import AnnData

from scident._frame import Frame
from scident._screen import Design, Plan
from scident._stats._hypothesis import Alternative, Hypothesis
from scident.io import backing_files
from scident.pp import GuideAssignment
from scident.tl import (
    Audit,
    Cis,
    Comparison,
    DoseResponse,
    Guides,
    Heterogeneity,
    Power,
    Programmes,
    Replicates,
    Responders,
    TimeCourse,
    WorkingGuides,
)

from ._findings import findings
from ._folder import claim
from ._methods import methods
from ._outputs import OUTPUTS, writers
from ._record import Record
from ._reopening import SavedGenes, SavedRun, SavedTable
from ._targets import target_table
from ._verdict import Verdict, cautions, model_verdict, verdict

if TYPE_CHECKING:
    from scident.model import MOCOcVAE
    from scident.tl._gene_table import GeneTable
    from scident.tl._stacked_tables import StackedTables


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
    min_effect, alternative
        What the changes were tested against.
    plan
        The choices that the tests made, which :meth:`write` puts in ``plan.json``.
    self_check, guides, proteins
        What the functions of these names return; ``None`` where the screen has no guides or proteins.
    groupby
        The column of ``obs`` with each cell's group, such as its cell type, if one was named.
    hits_by_group, genes_by_group, responders_by_group, activities_by_group
        What ``tl.hits``, ``tl.genes``, ``tl.responders`` (its ``targets``) and ``tl.programmes`` (its
        ``activities``) return with ``groupby``.
    signatures_by_group, proteins_by_group, interactions_by_group, guides_by_group
        The same for the functions of these names; of ``tl.guides``, its ``guides``.
    contrasts, contrast_genes
        What ``tl.hits`` and ``tl.genes`` return with ``contrasts``. In the tables of proteins and of
        signatures, and in those of hits and genes by group, the contrasts' rows follow the targets'.
    group_interactions, group_interaction_genes, group_interaction_signatures, group_interaction_proteins
        What ``tl.hits``, ``tl.genes``, ``tl.signatures`` and ``tl.proteins`` return with ``reference_group``.
    signatures, time_course, replicates, pseudobulk
        What the functions of these names return, if there are gene sets, times or replicates, or it was
        asked.
    cis, chromosome_loss, fitness, network, working_guides
        What the functions of these names return, where the screen has what each needs. The last has only the
        genes that changed.
    power
        The smallest changes that the run could have found, and what would help most.
    shifts, heterogeneity
        What the functions of these names return. The second is made only with a model.
    abundance
        What ``tl.abundance`` returns: whether a perturbation changes the share of each cell type.
    doses
        What ``tl.dose_response`` returns, if the design has doses.
    drugs_by_group, drug_points_by_group
        Its drugs and their points for each ``group``, if there are groups too.
    all_genes
        With over 20 million pairs of a target and a gene, ``genes`` has only the rows that ``tl.genes``
        returns with ``out``. This then stands for all rows, which :meth:`write` puts in ``genes.parquet``.
    all_by_group
        The same for ``genes_by_group`` and ``group_interaction_genes``, by name, if they are as long.
    assignment
        What :func:`scident.pp.assign_guides` found, if the guides were called.
    adata
        The cells, with the embeddings and the analyses' slots.
    labels
        Each cell's perturbation, as the tables spell it.
    counts_stamp
        What tells whether counts that stay on disk are still those that were tested.
    settings
        What the page records beside the model's settings.
    record
        How the run was made: its options, its inputs and the versions of the software.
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
    min_effect: float = 0
    alternative: Alternative = "two-sided"
    plan: Plan | None = None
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
    signatures_by_group: pd.DataFrame | None = None
    proteins_by_group: pd.DataFrame | None = None
    interactions_by_group: pd.DataFrame | None = None
    guides_by_group: pd.DataFrame | None = None
    contrasts: pd.DataFrame | None = None
    contrast_genes: pd.DataFrame | None = None
    group_interactions: pd.DataFrame | None = None
    group_interaction_genes: pd.DataFrame | None = None
    group_interaction_signatures: pd.DataFrame | None = None
    group_interaction_proteins: pd.DataFrame | None = None
    signatures: pd.DataFrame | None = None
    time_course: TimeCourse | None = None
    replicates: Replicates | None = None
    pseudobulk: AnnData | None = None
    cis: Cis | None = None
    chromosome_loss: pd.DataFrame | None = None
    fitness: pd.DataFrame | None = None
    network: pd.DataFrame | None = None
    working_guides: WorkingGuides | None = None
    power: Power | None = None
    shifts: pd.DataFrame | None = None
    heterogeneity: Heterogeneity | None = None
    abundance: pd.DataFrame | None = None
    doses: DoseResponse | None = None
    drugs_by_group: pd.DataFrame | None = None
    drug_points_by_group: pd.DataFrame | None = None
    all_genes: GeneTable | SavedGenes | None = None
    all_by_group: Mapping[str, StackedTables | SavedTable] | None = None
    assignment: GuideAssignment | None = None
    adata: AnnData | None = None
    labels: pd.Series | None = None
    counts_stamp: object = None
    settings: Mapping[str, object] = field(default_factory=dict)
    record: Record = field(default_factory=Record)

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Results:
        """Open the results in a folder that ``scident run`` or :meth:`write` made. No code in it is run.

        The tables come back exactly, and not rounded as in the CSV files. Large counts stay on disk. If the
        annotated cells, the pseudobulks or the model were removed or edited since, that part is ``None``,
        and a warning says so.
        """
        return cls(**SavedRun(Path(folder).expanduser()).attributes())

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
    def hypothesis(self) -> Hypothesis:
        """``min_effect`` and ``alternative`` together."""
        return Hypothesis(self.min_effect, self.alternative)

    @property
    def design(self) -> Design | None:
        """The design that was analysed; ``None`` for results that were put together with no model."""
        if "design" in self.record.options:
            return Design(**self.record.options["design"])
        return None if self.model is None else self.model.design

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
        return target_table(self)

    def doses_in(self, group: object) -> DoseResponse:
        """Return the drugs' curves in one group of cells, for :func:`scident.pl.dose_response`."""
        if self.drugs_by_group is None or self.drug_points_by_group is None:
            raise ValueError("These results have no curves by group. Run with dose_key and groupby.")
        no_genes = pd.DataFrame(columns=["group"])
        return DoseResponse(self.drugs_by_group, no_genes, None, self.drug_points_by_group).of_group(group)

    def findings(self) -> list[str]:
        """Return what happened, in a line for each topic."""
        return [finding.text for finding in findings(self)]

    def verdict(self) -> Verdict:
        """Return whether to believe the findings, with what the checks found."""
        return verdict(self)

    def model_verdict(self) -> list[str]:
        """Return whether to use the model's maps, and then each fault with what to do about it."""
        return model_verdict(self)

    def cautions(self) -> list[str]:
        """Return the reasons to doubt the findings, the gravest first."""
        return cautions(self)

    def summary(self) -> str:
        """Return the opening of the report as text: the findings, the verdict, every caution and the plan."""
        judged = self.verdict()
        doubts = [f"Caution: {line}" for line in self.cautions()]
        plan = [] if self.plan is None else ["", str(self.plan)]
        return (
            "\n".join([*self.findings(), "", " ".join([judged.text, *judged.checks]), *doubts, *plan]) + "\n"
        )

    def methods(self) -> str:
        """Return a methods section in Markdown: the tests of this run, their settings and references."""
        return methods(self)

    def diagnostics(self) -> str | None:
        """Return the model's fit, identifiability and scores as text, or ``None`` if none was trained."""
        if self.model is None:
            return None
        fit = [*self.model_verdict(), *self.model.report().details()]
        parts = ["\n".join(fit), str(self.model.identifiability())]
        if self.scores is not None:
            table = self.scores.to_string(index=False, float_format="{:.3f}".format, na_rep="")
            parts.append(f"Scores on held-out cells:\n{table}")
        return "\n\n".join(parts) + "\n"

    def __repr__(self) -> str:
        return "\n".join(self.findings())
