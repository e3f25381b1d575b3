"""Contrastive PCA on the mouse proteins and at scale, and factor analysis with fixed means.

Usage: python benchmarks/linear_models.py [SECTION ...]. The section `scale` needs the package's `benchmarks`
extra, 12 GB of memory and a quiet machine.
"""

import sys
import time
import tracemalloc
from functools import partial

import anndata
import numpy as np
import pandas as pd
import store
from scipy import linalg, sparse
from screens import DATA
from sklearn.metrics import silhouette_score

from scident.linear import ContrastivePCA, FixedMeansFactorAnalysis


def mice():
    """The silhouette of the hidden genotype in two dimensions."""
    adata = anndata.read_h5ad(DATA / "higuera2015_mouse_protein.h5ad")
    is_target, is_background = (
        adata.obs["cpca_role"].to_numpy() == role for role in ("target", "background")
    )
    rows = {}
    for name, values in ("missing as the mean", adata.X), ("missing as zero", np.nan_to_num(adata.X)):
        target, background = values[is_target], values[is_background]

        def score(alpha, target=target, background=background):
            points = ContrastivePCA(alpha=alpha, standardize=True).fit_transform(
                target, background=background
            )
            return f"{silhouette_score(points, adata.obs['genotype'][is_target]):.2f}"

        auto = ContrastivePCA(standardize=True).fit(target, background=background)
        rows[name] = {
            "PCA": score(0),
            "contrast 10": score(10),
            "chosen (contrast)": f"{score(auto.alpha_)} ({auto.alpha_:.3g})",
            "the four proposed": ", ".join(map(score, auto.alphas_)),
        }
    store.report("mice", pd.DataFrame(rows).T.rename_axis("silhouette"))


def scale():
    """Half of 100,000 x 2,000 sparse counts against the other half, at one contrast."""
    import contrastive

    rng = np.random.default_rng(0)
    base, loadings = rng.normal(-3.3, 1.3, 2000), rng.normal(0, 0.3, (6, 2000))

    def draw(k):
        rates = (np.exp(base + rng.normal(size=(5000, k)) @ loadings[:k]) for _ in range(10))
        return sparse.vstack(
            [sparse.csr_matrix(rng.poisson(x), dtype=np.float32) for x in rates], "csr"
        ).log1p()

    def with_package(target, background):
        model, dense = contrastive.CPCA(standardize=False), target.toarray()
        # By default it would first reduce the genes to 1,000 principal components.
        model.fit(dense, background.toarray(), preprocess_with_pca_dim=2000)
        return model.transform(dense, alpha_selection="manual", alpha_value=2)

    target, background = draw(6), draw(4)
    exact = linalg.eigh(np.cov(target.toarray().T) - 2 * np.cov(background.toarray().T))[1][:, -2:]
    truth = target @ exact
    methods = {
        "scident": lambda: ContrastivePCA(alpha=2).fit_transform(target, background=background),
        "contrastive": partial(with_package, target, background),
    }
    rows = {}
    for name, method in methods.items():
        tracemalloc.start()
        start, points = time.perf_counter(), np.real(method())
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        angle = linalg.subspace_angles(points - points.mean(axis=0), truth - truth.mean(axis=0)).max()
        rows[name] = {
            "seconds": f"{seconds:.1f}",
            "peak GB": f"{peak / 1e9:.2f}",
            "radians from exact": f"{angle:.0e}",
        }
    store.report("cpca-scale", pd.DataFrame(rows).T.rename_axis("package"))


def factors():
    """Two factors in ten dimensions, with unit noise and 2,000 rows in each environment."""
    rows, means = [], pd.DataFrame([[0, 0], [3, 0], [0, 3]])
    for seed in range(5):
        rng, y = np.random.default_rng(seed), np.repeat([0, 1, 2], 2000)
        truth = rng.normal(size=(2, 10))
        x = rng.normal(size=10) + rng.normal(means.to_numpy()[y]) @ truth + rng.normal(size=(6000, 10))
        three, two = (
            FixedMeansFactorAnalysis(means).fit(x, y),
            FixedMeansFactorAnalysis(means).fit(x[y < 2], y[y < 2]),
        )
        row = {
            "three: relative error of the loadings": linalg.norm(three.components_ - truth)
            / linalg.norm(truth)
        }
        for name, model, used in ("three", three, y < 3), ("two", two, y < 2):
            model.components_ = truth
            before = model.score(x[used], y[used])
            model.components_ = truth * [[1], [-1]]
            row[f"{name}: log likelihood lost by reflecting the truth"] = abs(
                before - model.score(x[used], y[used])
            )
        rows.append(row)
    store.report(
        "factors",
        pd.DataFrame(rows).apply(store.mean_and_spread).rename_axis("environments").to_frame("5 seeds"),
    )


SECTIONS = {section.__name__: section for section in (mice, factors, scale)}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
