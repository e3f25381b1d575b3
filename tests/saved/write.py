"""Save small files of every kind, with their expected outputs, for later releases to open.

Usage: python tests/saved/write.py FOLDER. Run it once for each format version, with the release that
introduces it. Never write a folder again.
"""

import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from lightning.pytorch import Callback
from saved_outputs import ESTIMATORS, SIZES, TRAINING, log_counts, outputs, query_cells, setup_of

from scident import datasets, flows, linear, pp
from scident.model import MOCOcVAE, MultiGroupVAE


class Stop(Callback):
    def on_train_batch_start(self, trainer, plan, *_):
        if plan.step == 150:
            raise InterruptedError


def write_models(cells, folder):
    MOCOcVAE.setup_anndata(cells, **setup_of(cells))
    model = MOCOcVAE(cells, **SIZES)
    model.train(checkpoint=folder / "finished.pt", **TRAINING)
    model.save(folder / "model")
    model.frame.save(folder / "frame.json")
    stopped = MOCOcVAE(cells, **SIZES)
    with suppress(InterruptedError):
        stopped.train(checkpoint=folder / "stopped.pt", checkpoint_interval=0, callbacks=[Stop()], **TRAINING)

    mixture = MOCOcVAE(cells, salient_prior="mixture", **SIZES)
    mixture.train(**TRAINING)
    mixture.save(folder / "mixture")

    query = MOCOcVAE.load_query_data(query_cells(cells), model)
    query.train(**TRAINING)
    query.save(folder / "query", save_anndata=True)

    MultiGroupVAE.setup_anndata(cells, group_key="cell_type")
    groups = MultiGroupVAE(cells, n_shared_latent=2, n_private_latent=1, n_hidden=8, seed=0)
    groups.train(**TRAINING)
    groups.save(folder / "groups")

    MOCOcVAE.setup_anndata(
        cells, perturbation_key="perturbation", control="control", layer="log", continuous=True
    )
    continuous = MOCOcVAE(cells, **SIZES)
    continuous.train(**TRAINING)
    continuous.save(folder / "continuous")


def write_estimators(cells, folder):
    values = log_counts(cells)
    control = (cells.obs["perturbation"] == "control").to_numpy()
    lanes = cells.obs["lane"].to_numpy()
    fitted = [
        linear.ContrastivePCA(2).fit(values[~control], background=values[control]),
        linear.ProbabilisticContrastivePCA(2, gamma=0.1).fit(values[~control], background=values[control]),
        linear.MultiStudyFactorAnalysis(1, 1).fit(values, lanes),
        linear.FixedMeansFactorAnalysis({"a": [0.0], "b": [1.0]}).fit(values, lanes),
        flows.TriangularFlow(max_steps=50, progress=False).fit(values[:, :2]),
        flows.TransportMap(n_hidden=4, max_steps=50, progress=False).fit(values[:, :2]),
    ]
    for kind, estimator in zip(ESTIMATORS, fitted, strict=True):
        estimator.save(folder / f"{kind.__name__}.npz")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1])
    cells = datasets.demo_screen(n_cells=300)[:, :50].copy()
    cells.obs = cells.obs[["perturbation", "cell_type"]].assign(
        lane=["a", "b"] * 150, mito=np.cos(np.arange(300))
    )
    if folder.name == "format-3":
        cells.obs["dose"] = np.where(cells.obs["perturbation"] == "control", 0, np.resize([1, 1, 10], 300))
    cells.obsm = {}
    cells.varm = {}
    cells.layers["log"] = cells.X.log1p()
    pp.select_genes(cells, n_top_genes=40)
    cells.write_h5ad(folder / "cells.h5ad", compression="gzip")
    write_models(cells, folder)
    if folder.name == "format-1":  # their format has not changed since
        write_estimators(cells, folder)
    np.savez_compressed(folder / "expected.npz", **outputs(cells, folder))
