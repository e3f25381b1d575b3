"""Every analysis of one screen, in one call."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from scident import pp, tl
from scident._arguments import listing, require_whole
from scident._counts import count_matrix
from scident._crispr import CrisprQuestions
from scident._effects import Engine, false_controls, require_read_rightly
from scident._features import GUIDE, feature_types
from scident._frame import Frame
from scident._gene_names import listed_pairs
from scident._keys import BLOCKS, CELL_TYPE, MAPS, map_key, obsm_key
from scident._labels import Labels, as_list, obs_column
from scident._notes import add_notes
from scident._questions import Questions
from scident._rows import on_disk, stamp
from scident._screen import BYTES_PER_TEST, CIS_DISTANCE, Contrasts, Design, Need, Screen
from scident._stats._hypothesis import Alternative, Hypothesis
from scident._where import with_places
from scident._workers import with_progress_option
from scident.io._gene_sets import GeneSets, read_signatures
from scident.report import Results
from scident.tl._activities import activities_by_group
from scident.tl._comparison import FrameSource, read_frame, shared_genes
from scident.tl._enrichment import over_representation
from scident.tl._gene_table import GeneTable
from scident.tl._genes import BYTES_PER_ROW, KEPT_FDR, chosen_pairs
from scident.tl._groups import Groups
from scident.tl._proteins import protein_fault
from scident.tl._scanpy_slot import write_scanpy_slot

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

_MIN_TRAINING_CONTROLS = 100
# A table of genes with more rows stays on disk, and only its leading rows are in the results.
_MAX_GENE_ROWS = 20_000_000
# What a run leaves in the cells. An earlier run's would pass for this one's.
_SLOTS = {
    "obs": ["scident_class", "scident_class_global", "scident_class_p_ko", "scident_genes_group", CELL_TYPE],
    "obsm": [key("scident", block) for block in BLOCKS for key in (obsm_key, map_key)],
    "varm": ["scident_programmes"],
    "uns": ["scident_genes", MAPS.format("scident"), "_scvi_uuid", "_scvi_manager_uuid"],
}


@with_progress_option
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

    def say(text: object) -> None:
        if progress:
            print(text, file=sys.stderr, flush=True)

    design = Design(**Design.of(design, {}).keywords)
    design.require_counts("analyse")
    count_matrix(adata, design.layer)
    if model_options and not train:
        raise ValueError(f"{listing(model_options)} would have no effect with train=False. Leave it out.")
    if max_steps is not None:
        require_whole(1, max_steps=max_steps)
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
    if train and n_top_genes is not None:
        pp.select_genes(
            adata,
            n_top_genes=n_top_genes,
            layer=design.layer,
            batch_key=design.batch_key,
            allow_fractional_counts=design.allow_fractional_counts,
        )
    screen = Screen(adata, design)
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
    n_rows = n_rows * (n_rows <= _MAX_GENE_ROWS) + n_rows * (len(groups.names) if groups else 0)
    Need((BYTES_PER_ROW + BYTES_PER_TEST) * n_rows).require(
        "The table of genes", "test only listed pairs, or leave out groupby"
    )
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
    if (fault := protein_fault(adata, design)) is not None:
        audit.notes.append(fault)
    say(audit)
    model = _untrained_model(adata, design, seed=seed, **model_options) if train else None
    if other is not None and model is not None and not model.fits_frame:
        raise ValueError(
            f"compare= needs this screen's own frame, and a model with a {model.salient_prior} prior fits "
            "none. Use the default prior, or train=False."
        )

    say("Testing targets and genes")
    require_read_rightly(engine)
    if design.guide_key is not None and (false := false_controls(engine)):
        audit.concerns.append(
            f"These control guides change the gene in their name: {listing(false)}. If they target it, give "
            "their cells that gene as their label."
        )
    hits = tl.hits(adata, engine, fdr=fdr, control_guides=True, **vars(hypothesis))
    table = GeneTable(engine, chosen_pairs(engine, pairs)(engine), hypothesis)
    is_long = len(table) > _MAX_GENE_ROWS
    genes = table.shortened(max(fdr, KEPT_FDR)) if is_long else table.whole()
    write_scanpy_slot(adata, "scident_genes", genes if pairs is None else None, screen)
    say("Checking responders and guides")
    results = Results(
        model=None,
        audit=audit,
        plan=engine.plan,
        hits=hits,
        genes=genes,
        all_genes=table if is_long else None,
        responders=tl.responders(adata, engine, hits=hits),
        programmes=None,
        interactions=tl.interactions(adata, engine, fdr=fdr),
        trust=None,
        fdr=fdr,
        min_effect=min_effect,
        alternative=alternative,
        pseudobulk=samples,
        adata=adata,
        counts_stamp=counts_stamp,
        assignment=assignment,
        settings=design.keywords | {"moi": screen.moi, "genes tested": len(engine.columns)},
        shifts=tl.shifts(adata, engine, fdr=fdr),
        self_check=tl.self_check(adata, engine, fdr=fdr),
        guides=tl.guides(adata, engine, modality=modality, fdr=fdr) if screen.has_guides else None,
        proteins=tl.proteins(adata, engine, **vars(hypothesis))
        if tl.has_proteins(adata) and fault is None
        else None,
    )
    results = _with_abundance(crispr.answered(questions.answered(results, say), say), adata, engine)
    if model is None:
        say("Finding programmes")
        found = None if few_controls else _programmes_without_model(adata, engine, results)
        results = _with_activities(replace(results, programmes=found), adata, engine, groups)
        return _interpreted(results, sets, other)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=__name__)  # the results' cautions have them
        model.train(
            max_steps=max_steps,
            checkpoint=checkpoint,
            accelerator=accelerator,
            enable_progress_bar=progress,
        )
    say("Finding programmes")
    with model._holding(adata, engine):
        tl.embed(adata, model)
        results = replace(
            results,
            model=model,
            programmes=tl.programmes(adata, model, hits=hits),
            trust=tl.trust(adata, model, keys=[*as_list(label_keys), *as_list(design.replicate_key)]),
            scores=tl.evaluate(adata, model, cluster_key=cluster_key, label_keys=label_keys),
            settings={**results.settings, "n_top_genes": n_top_genes, "max_steps": max_steps},
        )
        results = with_places(results, adata, model, say)
    return _interpreted(_with_activities(results, adata, engine, groups), sets, other)


def _with_abundance(results: Results, adata: AnnData, engine: Engine) -> Results:
    """Test the shares of the user's groups or, if those are samples such as days, of the types found."""
    types = engine.cell_types
    has_types = len(types.categories) > 1
    if has_types:
        adata.obs[CELL_TYPE] = pd.Series(types, engine.screen.rows).reindex(range(adata.n_obs)).array
    for groupby in as_list(results.groupby) + [None] * has_types:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=UserWarning, module=__name__)  # of untested groups
            table = tl.abundance(adata, engine, groupby=groupby, fdr=results.fdr, **vars(results.hypothesis))
        if table["pvalue"].notna().any():
            return replace(results, abundance=table)
    return results


def _with_activities(results: Results, adata: AnnData, engine: Engine, groups: Groups | None) -> Results:
    """Add what the programmes do in each group, and at each dose."""
    found = results.programmes
    factors = None if found is None or found.frame is None else found.frame.programmes
    groups = groups if groups and groups.have_controls else None
    if groups is not None and found is not None and factors is not None:
        results = replace(results, activities_by_group=found.marked(activities_by_group(groups, factors)))
    if engine.design.dose_key is not None:
        doses = tl.dose_response(adata, engine, programmes=found or False, fdr=results.fdr)
        by_group = groups and tl.dose_response(
            adata, engine, programmes=False, groupby=groups.key, fdr=results.fdr
        )
        results = replace(results, doses=doses, drugs_by_group=by_group.drugs if by_group else None)
    return results


def _programmes_without_model(adata: AnnData, engine: Engine, results: Results) -> tl.Programmes | None:
    """A frame asks more of the cells than the tests do. If it cannot be fitted, the tests still stand."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Confounded design")  # the audit has said so
            return tl.programmes(adata, engine, hits=results.hits)
    except ValueError as error:
        results.audit.concerns.append(f"Programmes could not be fitted: {error}")
        return None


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
