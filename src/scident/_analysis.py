"""The whole job on one screen, for the command line."""

from __future__ import annotations

import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData

from scident import io, pp, report, tl
from scident._files import PARTIAL, staged, write_csv, write_workbook
from scident._keys import OUTPUTS
from scident._labels import clean_labels, complete_labels
from scident.model import MOCOcVAE

_CHECKPOINT = "checkpoint.pt"
# A spreadsheet opens about a million rows. The workbook is for reading, and takes fewer.
_CSV_GENE_ROWS = 1_000_000
_SHEET_GENE_ROWS = 50_000


def analyse(
    adata: AnnData,
    out: Path,
    *,
    setup: dict[str, Any],
    options: dict[str, Any],
    scoring: dict[str, Any],
    n_top_genes: int,
    source: str,
    max_steps: int | None = None,
    replicate_key: str | None = None,
    fdr: float = 0.05,
) -> str:
    """Run every analysis, write the results to ``out`` and return a summary.

    A failure leaves only the checkpoint of the training, from which the same call goes on.
    """

    def some(*keys: str) -> dict[str, Any]:
        return {key: setup[key] for key in keys if key in setup}

    audit = tl.audit(adata, **some("perturbation_key", "control", "batch_key", "guide_key"))
    _say(str(audit))
    pp.select_genes(adata, n_top_genes=n_top_genes, **some("layer", "batch_key", "allow_fractional_counts"))
    MOCOcVAE.setup_anndata(adata, **setup)
    if replicate_key is not None:  # a gap in it must not come to light only after the training
        labelled = clean_labels(adata.obs[setup["perturbation_key"]]).notna()
        complete_labels(AnnData(obs=adata.obs.loc[labelled, [replicate_key]]), "replicate_key", replicate_key)
    model = MOCOcVAE(adata, **options)
    # Staging first shows a folder that cannot be written before the training, not after it.
    with staged(out) as scratch:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=__name__)  # the summary has them
            model.train(max_steps=max_steps, checkpoint=out / _CHECKPOINT)
        _say("Testing targets and genes")
        hits = tl.hits(adata, model, fdr=fdr, control_guides=True)
        genes = tl.genes(adata, model, replicate_key=replicate_key, gene_list=_tested_genes(adata, model))
        _say("Finding responders and programmes")
        tl.embed(adata, model)
        results = report.Results(
            model=model,
            audit=audit,
            hits=hits,
            genes=genes,
            responders=tl.responders(adata, model, hits=hits),
            programmes=tl.programmes(adata, model, hits=hits),
            interactions=tl.interactions(adata, model, fdr=fdr),
            trust=tl.trust(adata, model, keys=[*scoring["label_keys"], *filter(None, [replicate_key])]),
            fdr=fdr,
        )
        scores = tl.evaluate(adata, model, **scoring)
        _say("Writing the results")
        settings = {"n_top_genes": n_top_genes, "max_steps": max_steps, "replicate_key": replicate_key}
        report.write(results, scratch / "report.html", title=source, settings=settings)
        _write_tables(results, scores, scratch)
        results.programmes.write_gmt(scratch / "programmes.gmt")
        if model.frame is not None:
            model.frame.save(scratch / "frame.json")
        model.save(scratch / "model")
        io.write_h5ad(adata, scratch / "annotated.h5ad")
        table = scores.to_string(index=False, float_format="{:.3f}".format, na_rep="")
        parts = "\n".join(results.findings()), model.report(), model.identifiability()
        summary = "".join(f"{part}\n\n" for part in parts) + f"Scores on held-out cells:\n{table}\n"
        (scratch / "summary.txt").write_text(summary, encoding="utf-8")
        stale = set(OUTPUTS) - {path.name for path in scratch.iterdir()}
    for name in stale:
        (out / name).unlink(missing_ok=True)  # an overwritten run's would not match this model
    (out / _CHECKPOINT).unlink()
    for folder in out.glob(f"{PARTIAL}*"):  # what a killed run could not clear away
        shutil.rmtree(folder)
    return summary


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _tested_genes(adata: AnnData, model: MOCOcVAE) -> pd.Index:
    """Return the model's genes and the targets' own, whose change shows that a guide works."""
    design = model.design
    targets = {name for label in design.perturbations for name in design.parts(label)}
    return adata.var_names[adata.var_names.isin({*design.genes, *targets})]


def _write_tables(results: report.Results, scores: pd.DataFrame, folder: Path) -> None:
    found, genes = results.programmes, results.genes
    rank = genes.groupby("perturbation", observed=True).cumcount()
    significant = genes["qvalue"] <= results.fdr
    tables = {
        "hits": results.hits.reset_index(),
        "genes": genes[significant | (rank < max(_CSV_GENE_ROWS // len(results.audit.targets), 1))],
        "guides": results.responders.guides,
        "responders": results.responders.targets.reset_index(),
        "programme_genes": found.genes.dropna(subset="list"),
        "programme_targets": found.targets.assign(cluster=found.clusters).reset_index(),
        "interactions": results.interactions.reset_index(),
        "trust": results.trust,
        "design": results.audit.targets.reset_index(),
        "lanes": results.audit.lanes.reset_index(),
        "scores": scores,
    }
    for name, table in tables.items():
        write_csv(table, folder / f"{name}.csv")
    leading = rank[significant].nsmallest(_SHEET_GENE_ROWS).index.sort_values()
    write_workbook(tables | {"genes": genes.loc[leading]}, folder / "tables.xlsx")
