"""The whole job on one screen, for the command line."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from anndata import AnnData

from scident import pp, tl
from scident._checks import obs_column
from scident._files import staged, write_csv
from scident.model import MOCOcVAE


def analyse(
    adata: AnnData,
    out: Path,
    *,
    setup: dict[str, Any],
    options: dict[str, Any],
    scoring: dict[str, Any],
    n_top_genes: int,
    max_steps: int | None = None,
) -> str:
    """Select genes, train, embed and score; write the results to ``out`` and return a summary."""
    for key in filter(None, [scoring["cluster_key"], *scoring["label_keys"]]):
        obs_column(adata, "a column to score", key)
    shared = {key: setup[key] for key in ("layer", "batch_key", "allow_fractional_counts") if key in setup}
    pp.select_genes(adata, n_top_genes=n_top_genes, **shared)
    MOCOcVAE.setup_anndata(adata, **setup)
    model = MOCOcVAE(adata, **options)
    # Staging first shows a folder that cannot be written before the training, not after it.
    with staged(out) as scratch:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=__name__)  # the summary has them
            model.train(max_steps=max_steps)
        tl.embed(adata, model)
        scores = tl.evaluate(adata, model, **scoring)
        table = scores.to_string(index=False, float_format="{:.3f}".format, na_rep="")
        if model.frame is not None:
            model.frame.save(scratch / "frame.json")
        summary = f"{model.report()}\n\n{model.identifiability()}\n\nScores on held-out cells:\n{table}\n"
        model.save(scratch / "model")
        adata.write_h5ad(scratch / "annotated.h5ad")
        write_csv(scores, scratch / "scores.csv")
        (scratch / "summary.txt").write_text(summary, encoding="utf-8")
    if model.frame is None:
        (out / "frame.json").unlink(missing_ok=True)  # an overwritten run's would not match this model
    return summary
