"""Every analysis of one screen, in one call."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from scident import _steps, pp, tl
from scident._arguments import listing, require_whole
from scident._counts import count_matrix
from scident._crispr import CrisprQuestions
from scident._effects import Engine
from scident._features import GUIDE, feature_types
from scident._frame import Frame
from scident._gene_names import listed_pairs
from scident._keys import BLOCKS, CELL_TYPE, MAPS, map_key, obsm_key
from scident._labels import Labels, as_list, obs_column
from scident._memory import require_memory
from scident._notes import add_notes
from scident._passes import copy_of, unchanging
from scident._questions import Questions
from scident._rows import on_disk, stamp
from scident._screen import CIS_DISTANCE, Contrasts, Design, Screen
from scident._stages import Stages
from scident._stats._hypothesis import Alternative, Hypothesis
from scident._where import mapped, regions
from scident._workers import say, with_progress_option
from scident.io._gene_sets import GeneSets, read_signatures
from scident.report import Record, Results
from scident.report._digest import digest
from scident.report._methods import described
from scident.report._record import recorded
from scident.report._reopening import SavedRun
from scident.tl._comparison import FrameSource, read_frame, shared_genes
from scident.tl._enrichment import over_representation
from scident.tl._genes import KEPT_FDR

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

_MIN_TRAINING_CONTROLS = 100
# What a run leaves in the cells. An earlier run's would pass for this one's.
_SLOTS = {
    "obs": ["scident_class", "scident_class_global", "scident_class_p_ko", "scident_genes_group", CELL_TYPE],
    "obsm": [key("scident", block) for block in BLOCKS for key in (obsm_key, map_key)],
    "varm": ["scident_programmes"],
    "uns": ["scident_genes", MAPS.format("scident"), "_scvi_uuid", "_scvi_manager_uuid"],
}


@with_progress_option
@unchanging()
def analyse(
    adata: AnnData,
    design: Design,
    *,
    reference: Hashable | None = None,
    contrasts: Contrasts | None = None,
    groupby: str | None = None,
    reference_group: Hashable | None = None,
    min_effect: float = 0,
    alternative: Alternative = "two-sided",
    pseudobulk: bool = False,
    train: bool = True,
    n_top_genes: int | None = 2000,
    fdr: float = 0.05,
    pairs: pd.DataFrame | None = None,
    cis_distance: int = CIS_DISTANCE,
    gene_sets: GeneSets | None = None,
    compare: FrameSource | None = None,
    modality: Literal["interference", "activation", "knockout"] | None = None,
    assignment: pp.GuideAssignment | None = None,
    cluster_key: str | None = None,
    label_keys: Labels | None = None,
    max_steps: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    accelerator: str = "auto",
    seed: int = 0,
    reuse: str | os.PathLike[str] | SavedRun | None = None,
    before_training: Callable[[Results], object] | None = None,
    progress: bool = True,
    **model_options: Any,
) -> Results:
    """Make every analysis of ``scident run``. The tests come first, so a fault shows before any training.

    Parameters
    ----------
    adata
        Raw counts. It is not changed: the annotated cells are ``results.adata``, which shares its matrices.
        With :func:`scident.io.add_genome` and ``add_library``, the tests that need those are made too.
    design
        Which column says what.
    reference, contrasts
        As in :func:`scident.tl.hits`. These comparisons are made beside those with the controls.
    groupby
        An ``obs`` column, such as the cell type or the day. The analyses are then also made in each group,
        and the groups' abundance is tested.
    reference_group
        One of those groups. How each response differs from its response there is then tested too.
    min_effect, alternative
        As in :func:`scident.tl.genes`, for hits, genes, proteins, gene sets and abundance.
    pseudobulk
        Also give :func:`scident.tl.pseudobulk`.
    train
        If false, leave out the model, the maps and :func:`scident.tl.heterogeneity`. The rest needs no torch.
    n_top_genes
        How many variable genes to model. With ``None``, those that :func:`scident.pp.select_genes` has
        marked, or else all. The tests take every expressed gene, whatever is modelled.
    fdr
        The false discovery rate for hits, genes, pairs and gene sets.
    pairs
        As in :func:`scident.tl.genes`.
    cis_distance
        The ``distance`` of :func:`scident.tl.cis`, which is run if the cells have a genome.
    gene_sets
        Each target is tested on them, by :func:`scident.tl.signatures`. They also name the genes of each
        programme and each target, by :func:`scident.tl.enrichment`.
    compare
        Another screen's frame, or its file, as ``b`` of :func:`scident.tl.compare_programmes`.
    modality
        As in :func:`scident.tl.guides`, which is run if there are guides, or targets that name genes.
    assignment
        What :func:`scident.pp.assign_guides` returned, for the report's figure of the guide calls.
    cluster_key, label_keys
        As in :func:`scident.tl.evaluate`.
    max_steps, checkpoint, accelerator
        As in :meth:`~scident.model.MOCOcVAE.train`. The checkpoint is the only file that is written.
    seed
        Seeds the model and its training.
    reuse
        The folder of an earlier run, which is only read. Each stage whose cells, options and software are
        unchanged is taken from it. The results are those of a run without it.
    before_training
        A function to call with the results of the tests, before a model is trained.
    progress
        Print the audit, each stage and, in a large screen, the time that is left of it.
    **model_options
        Arguments of :class:`~scident.model.MOCOcVAE`, such as ``n_salient_latent``.

    Returns
    -------
    The :class:`~scident.report.Results`, whose :meth:`~scident.report.Results.write` saves them.

    Examples
    --------
    >>> import scident
    >>> adata = scident.datasets.demo_screen(n_cells=1000)
    >>> design = scident.Design(perturbation_key="perturbation", control="control")
    >>> analyse(adata, design, train=False, progress=False).hits.loc["P1T1", "status"]
    'hit'
    """
    design = Design(**Design.of(design, {}).keywords)
    design.require_counts("analyse")
    count_matrix(adata, design.layer)
    if model_options and not train:
        raise ValueError(f"{listing(model_options)} would have no effect with train=False. Leave it out.")
    if max_steps is not None:
        require_whole(1, max_steps=max_steps)
    if train and n_top_genes is not None:
        require_whole(1, n_top_genes=n_top_genes)
    keys = {"cluster_key": cluster_key, "label_keys": label_keys, "groupby": groupby}
    _require_columns(adata, design, keys)
    gene_sets = None if gene_sets is None else read_signatures(gene_sets)
    hypothesis = Hypothesis(min_effect, alternative)
    other = None if compare is None else read_frame(compare)

    adata = _without_earlier_slots(adata)
    if adata.var_names.has_duplicates:
        repeated = listing(adata.var_names[adata.var_names.duplicated()].unique(), 5)
        add_notes(adata, f"Repeated gene names were numbered: {repeated}.")
        adata.var_names_make_unique()
    if (is_guide := design.guides_among_genes(adata)).any():
        adata.var["feature_types"] = np.where(is_guide, GUIDE, feature_types(adata.var))
    counts = count_matrix(adata, design.layer)
    counts_stamp = stamp(counts) if on_disk(counts) else None
    earlier = SavedRun(Path(reuse).expanduser()) if isinstance(reuse, str | os.PathLike) else reuse
    # Each stage reads some of these. Its results are reused only if those are unchanged.
    tested = {"design": design.keywords, **vars(hypothesis), "pairs": pairs}
    called = {"fdr": fdr, "modality": modality, "cis_distance": cis_distance}
    grouped = {"groupby": groupby, "reference_group": reference_group}
    asked = {"reference": reference, "contrasts": contrasts}
    asked |= {"gene_sets": gene_sets and digest([*gene_sets.items()])}
    fitted: dict[str, Any] = {
        "train": train,
        "n_top_genes": n_top_genes,
        "max_steps": max_steps,
        "seed": seed,
    }
    fitted |= {"design": design.keywords, "accelerator": accelerator, **model_options}
    scored: dict[str, Any] = {"cluster_key": cluster_key, "label_keys": label_keys}
    others = {"pseudobulk": pseudobulk, "compare": other}
    record = Record(options=recorded(tested | called | grouped | asked | fitted | scored | others))
    screen = Screen(adata, design)  # it copies the counts, and what follows reads that copy
    stages = Stages(adata, digest(copy_of(counts).checksums), earlier)
    if stages.is_of_other_cells:
        say("The earlier run's cells or software differ from these, so its tests and model are not reused.")
    if train and n_top_genes is not None:
        pp.select_genes(
            adata,
            n_top_genes=n_top_genes,
            layer=design.layer,
            batch_key=design.batch_key,
            allow_fractional_counts=design.allow_fractional_counts,
        )
    engine = Engine(screen, () if pairs is None else listed_pairs(screen.var, screen.targets, pairs)[1])
    questions = Questions(
        adata,
        engine,
        hypothesis,
        reference=reference,
        contrasts=contrasts,
        groupby=groupby,
        reference_group=reference_group,
        gene_sets=gene_sets,
        pairs=pairs,
    )
    sets = None if questions.sets is None else questions.sets.members(engine.names)
    crispr = CrisprQuestions(adata, engine, modality, cis_distance, fdr)
    samples = tl.pseudobulk(adata, engine, groupby=groupby) if pseudobulk else None
    if other is not None:
        shared_genes(screen.var.index[screen.common], (other.programmes or other).weights.index)
    groups = questions.groups
    n_rows = len(engine.columns) * int(engine.tested.sum()) if pairs is None else len(pairs)
    is_long = n_rows + len(engine.table) > _steps.MAX_GENE_ROWS
    require_memory(engine, n_rows, len(groups.names) if groups else 0, train)
    audit = tl.audit(adata, engine)
    audit.notes.extend(questions.notes)
    few_controls = screen.moi == "high" and screen.labels.isin(design.control).sum() < _MIN_TRAINING_CONTROLS
    if train and few_controls:
        train = False
        audit.notes.append(
            "No model was trained: it needs control cells, and almost every cell has a target."
        )
    if screen.has_guides and len(unnamed := screen.targets[screen.own_genes.getnnz(axis=1) == 0]):
        audit.notes.append(
            f"Targets that name no gene of the data, and so have no own gene: {listing(unnamed)}."
        )
    say(audit)
    model = _untrained_model(adata, design, seed=seed, **model_options) if train else None
    if other is not None and model is not None and not model.fits_frame:
        raise ValueError(
            f"compare= needs this screen's own frame, and a model with a {model.salient_prior} prior fits "
            "none. Use the default prior, or train=False."
        )

    def stage(name: str, options: dict[str, Any], step: Callable[..., dict], *arguments: Any) -> dict:
        return stages.run(name, options, partial(step, *arguments), audit.notes, audit.concerns)

    def with_stage(name: str, options: dict[str, Any], step: Callable[..., dict], *arguments: Any) -> Results:
        return replace(results, **stage(name, options, step, *arguments))

    kept = max(fdr * is_long, KEPT_FDR)  # a table that is kept whole does not depend on the rate
    found = stage(
        "gene tests", tested | {"kept": kept}, _steps.genes, adata, engine, pairs, hypothesis, kept, audit
    )
    found |= stage(
        "tests of targets", tested | called, _steps.targets, adata, engine, hypothesis, fdr, modality
    )
    results = Results(
        **found,
        model=None,
        audit=audit,
        programmes=None,
        trust=None,
        fdr=fdr,
        **vars(hypothesis),
        groupby=groupby,
        pseudobulk=samples,
        adata=adata,
        labels=pd.Series(design.read_labels(adata), adata.obs_names),
        counts_stamp=counts_stamp,
        assignment=assignment,
        settings=design.keywords | {"moi": screen.moi, "genes tested": len(engine.columns)},
        record=replace(record, stages=stages.done),
    )
    tested |= called
    results = with_stage("further comparisons", tested | grouped | asked, questions.answered, results)
    results = with_stage("tests of guides and power", tested, crispr.answered, results)
    results = with_stage("abundance", tested | grouped, _steps.abundance, results, adata, engine)
    if model is not None:
        training = {"max_steps": max_steps, "checkpoint": checkpoint, "accelerator": accelerator}
        waiting = before_training and partial(before_training, results)
        results = with_stage("model", fitted, _steps.trained, model, waiting, progress, training)
        assert results.model is not None
        model = results.model
        fitted |= {"weights": stages.done["model"]["outputs"]}
        with model._holding(adata, engine):
            results = with_stage("maps", fitted | scored, partial(mapped, **scored), adata, model)
            results = with_stage("programmes", tested | fitted, _steps.programmes, results, adata, engine)
            results = with_stage("regions", tested | fitted, regions, results, adata, model)
        results = replace(
            results,
            settings={**results.settings, "n_top_genes": n_top_genes, "max_steps": max_steps},
            record=replace(results.record, model=recorded(described(model))),
        )
    elif not few_controls:
        results = with_stage("programmes", tested | fitted, _steps.programmes, results, adata, engine)
    results = with_stage(
        "activities", tested | fitted | grouped, _steps.activities, results, adata, engine, groups
    )
    return _interpreted(results, sets, other)


def _interpreted(results: Results, sets: dict[str, list[str]] | None, other: Frame | None) -> Results:
    """Add the pathways, and the comparison with another screen."""
    found = results.programmes
    if sets is not None:
        parts = [results.genes] if results.all_genes is None else results.all_genes.blocks()
        pathways = [over_representation(part, sets, results.fdr) for part in parts]
        results = replace(
            results,
            programme_pathways=None if found is None else over_representation(found, sets, results.fdr),
            target_pathways=pd.concat(
                [part for part in pathways if len(part)] or pathways, ignore_index=True
            ),
        )
    if other is None:
        return results
    if found is None or results.frame is None:
        results.audit.concerns.append("No comparison was made, since this screen has no frame.")
        return results
    comparison = tl.compare_programmes(found if found.frame else results.frame, other)
    return replace(results, comparison=comparison)


def _require_columns(adata: AnnData, design: Design, other_keys: dict[str, Any]) -> None:
    for argument, value in other_keys.items():
        for key in as_list(value):
            obs_column(adata, argument, key)
    for argument, value in {**design.keywords, "groupby": other_keys["groupby"]}.items():
        if argument.endswith(("_key", "_keys", "groupby")) and (
            own := set(as_list(value)) & {*_SLOTS["obs"]}
        ):
            raise ValueError(
                f"{argument} names {listing(own)}, which the run writes anew. Rename the column."
            )


def _without_earlier_slots(adata: AnnData) -> AnnData:
    """Return the cells with annotations of their own. No matrix is copied."""

    def others(slot: str) -> dict[str, Any]:
        dropped = [None, *_SLOTS.get(slot, [])]  # newer anndata lists X as the layer None
        return {key: value for key, value in getattr(adata, slot).items() if key not in dropped}

    raw = adata.raw
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* names are not unique")  # anndata has said so already
        return AnnData(
            adata.X,
            adata.obs.drop(columns=_SLOTS["obs"], errors="ignore"),
            adata.var.copy(),
            raw=None if raw is None else {"X": raw.X, "var": raw.var, "varm": dict(raw.varm)},
            **{slot: others(slot) for slot in ("layers", "obsm", "varm", "obsp", "varp", "uns")},
        )


def _untrained_model(adata: AnnData, design: Design, **options: Any) -> MOCOcVAE:
    """Return a model that is ready to train, or say why there is none."""
    from scident.model import MOCOcVAE

    require_whole(0, seed=options["seed"])
    try:
        MOCOcVAE.setup_anndata(adata, design)
        return MOCOcVAE(adata, **options)
    except ValueError as error:
        raise ValueError(
            f"{error} To have only the tests, which need no model, use --no-model, or train=False."
        ) from error
