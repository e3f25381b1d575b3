"""What the stages of a run do. Each function returns the attributes that it adds to the results."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pandas as pd
from anndata import AnnData

from scident import tl
from scident._arguments import listing
from scident._effects import Engine, false_controls, require_read_rightly
from scident._keys import CELL_TYPE
from scident._labels import as_list
from scident._stats._hypothesis import Hypothesis
from scident._workers import say
from scident.report import Results
from scident.tl._activities import activities_by_group
from scident.tl._gene_table import GeneTable
from scident.tl._genes import chosen_pairs
from scident.tl._groups import Groups
from scident.tl._guides import Modality
from scident.tl._scanpy_slot import write_scanpy_slot

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

# A table of genes with more rows stays on disk, and only its leading rows are in the results.
MAX_GENE_ROWS = 20_000_000


def genes(
    adata: AnnData,
    engine: Engine,
    pairs: pd.DataFrame | None,
    hypothesis: Hypothesis,
    kept_fdr: float,
    audit: tl.Audit,
) -> dict[str, Any]:
    """Check the reading against the counts, and test the genes."""
    say("Testing targets and genes")
    require_read_rightly(engine)
    if engine.design.guide_key is not None and (false := false_controls(engine)):
        audit.concerns.append(
            f"These control guides change the gene in their name: {listing(false)}. If they target it, give "
            "their cells that gene as their label."
        )
    table = GeneTable(engine, chosen_pairs(engine, pairs)(engine), hypothesis)
    is_long = len(table) > MAX_GENE_ROWS
    genes = table.shortened(kept_fdr) if is_long else table.whole()
    write_scanpy_slot(adata, "scident_genes", genes if pairs is None else None, engine.screen)
    return {"genes": genes, "all_genes": table if is_long else None}


def targets(
    adata: AnnData,
    engine: Engine,
    hypothesis: Hypothesis,
    fdr: float,
    modality: Modality | None,
) -> dict[str, Any]:
    """Find the hits, and check them."""
    cells = adata, engine
    hits = tl.hits(*cells, fdr=fdr, control_guides=True, **vars(hypothesis))
    say("Checking responders and guides")
    return {
        "plan": engine.plan,
        "hits": hits,
        "responders": tl.responders(*cells, hits=hits),
        "interactions": tl.interactions(*cells, fdr=fdr),
        "shifts": tl.shifts(*cells, fdr=fdr),
        "self_check": tl.self_check(*cells, fdr=fdr),
        "guides": tl.guides(*cells, modality=modality, fdr=fdr) if engine.screen.has_guides else None,
    }


def trained(
    model: MOCOcVAE, before: Callable[[], object] | None, progress: bool, options: dict[str, Any]
) -> dict[str, Any]:
    """Train the model."""
    if before is not None:
        before()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=__name__)  # the results' cautions have them
        model.train(enable_progress_bar=progress, **options)
    return {"model": model}


def abundance(results: Results, adata: AnnData, engine: Engine) -> dict[str, Any]:
    """Test the shares of the user's groups, and of the cell types if those leave a change of mix unshown."""
    types = engine.cell_types
    has_types = len(types.categories) > 1
    if has_types:
        adata.obs[CELL_TYPE] = pd.Series(types, engine.screen.rows).reindex(range(adata.n_obs)).array
    unshown = {*results.hits.index[results.hits["mix_qvalue"] <= results.fdr]}
    tables: list[pd.DataFrame] = []
    for groupby in as_list(results.groupby) + [None] * has_types:
        if tables and (not unshown or tables[0]["group"].isin(types.categories).any()):
            break
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=UserWarning, module=__name__)  # of untested groups
            table = tl.abundance(adata, engine, groupby=groupby, fdr=results.fdr, **vars(results.hypothesis))
        if table["pvalue"].notna().any():
            tables.append(table)
            unshown -= {*table["perturbation"][table["qvalue"] <= results.fdr]}
    return {"abundance": pd.concat(tables[::-1], ignore_index=True)} if tables else {}


def activities(results: Results, adata: AnnData, engine: Engine, groups: Groups | None) -> dict[str, Any]:
    """Return what the programmes do in each group, and at each dose."""
    found = results.programmes
    factors = None if found is None or found.frame is None else found.frame.programmes
    tables: dict[str, Any] = {}
    groups = groups if groups and groups.have_controls else None
    if groups is not None and found is not None and factors is not None:
        tables["activities_by_group"] = found.marked(activities_by_group(groups, factors))
    if engine.design.dose_key is not None:
        doses = tl.dose_response(adata, engine, programmes=found or False, fdr=results.fdr)
        by_group = groups and tl.dose_response(
            adata, engine, programmes=False, groupby=groups.key, fdr=results.fdr
        )
        tables["doses"] = doses
        if by_group:
            tables["drugs_by_group"] = by_group.drugs
            tables["drug_points_by_group"] = by_group.points.query("kind == 'drug'").reset_index(drop=True)
    return tables


def programmes(results: Results, adata: AnnData, engine: Engine) -> dict[str, Any]:
    """Find the programmes, from the model if there is one."""
    say("Finding programmes")
    if results.model is not None:
        return {"programmes": tl.programmes(adata, results.model, hits=results.hits)}
    # A frame asks more of the cells than the tests do. If it cannot be fitted, the tests still stand.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Confounded design")  # the audit has said so
            return {"programmes": tl.programmes(adata, engine, hits=results.hits)}
    except ValueError as error:
        results.audit.concerns.append(f"Programmes could not be fitted: {error}")
        return {}
