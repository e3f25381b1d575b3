"""Flows in five dimensions, against latents that a map of their own class mixed. Nothing is aligned.

Usage: python benchmarks/flow_recovery.py
"""

from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import store
from scipy import linalg, special, stats

from scident.flows import TransportMap, TriangularFlow

N_TRAINING, N_TEST, SIZE = 8000, 2000, 5


def triangular(z, rng):
    """Each axis is skewed, and then moved and scaled by the earlier ones."""
    x = np.zeros_like(z)
    for j in range(z.shape[1]):
        shift, scale = np.tanh(x[:, :j] @ rng.normal(size=(j, 2))).T if j else np.zeros((2, 1))
        x[:, j] = 2 * shift + np.exp(scale / 2) * np.sinh(np.arcsinh(z[:, j]) + rng.uniform(-0.5, 0.5))
    return x


def convex(z, rng):
    """The gradient of a quadratic plus softplus ridges."""
    root, ridges = rng.normal(size=(z.shape[1],) * 2) / 3, rng.normal(size=(z.shape[1], 6))
    return (
        z @ (root @ root.T + np.eye(len(root)) / 2)
        + special.expit(2 * z @ ridges + rng.normal(size=6)) @ ridges.T
    )


def worst(a, b, ranks=False):
    """Return the lowest correlation of an axis with its namesake."""
    a, b = (stats.rankdata(x, axis=0) if ranks else x for x in (a, b))
    return np.diag(np.corrcoef(a.T, b.T), a.shape[1]).min()


def fit(make, x, seed):
    return {"z": make(seed=seed, progress=False).fit(x[:N_TRAINING]).forward(x[N_TRAINING:])}


if __name__ == "__main__":
    rng, rows = np.random.default_rng(0), {}
    normal = rng.normal(size=(N_TRAINING + N_TEST, SIZE))
    skewed, root = rng.gamma(3, size=normal.shape) / 2 - 1.5, rng.normal(size=(SIZE, SIZE))
    cases = {
        "triangular": (TriangularFlow, normal, triangular(normal, rng)),
        "triangular ICA, by ranks": (partial(TriangularFlow, "independent"), skewed, triangular(skewed, rng)),
        "transport": (TransportMap, normal, convex(normal, rng)),
        "transport, Gaussian closed form": (
            TransportMap,
            normal,
            normal @ linalg.sqrtm(root @ root.T + np.eye(SIZE)),
        ),
    }
    for name, (make, z, x) in cases.items():
        runs = [
            store.cached("flows", f"{name}-{seed}", partial(fit, make, x, seed))["z"] for seed in range(5)
        ]
        truth, ranks = z[N_TRAINING:], "ranks" in name
        linear = np.c_[x, np.ones(len(x))] @ np.linalg.lstsq(np.c_[x, np.ones(len(x))], z)[0]
        rows[name] = {
            "worst axis and seed, against the truth": f"{min(worst(run, truth, ranks) for run in runs):.3f}",
            "between seeds": f"{min(worst(*pair, ranks) for pair in combinations(runs, 2)):.3f}",
            "RMS error": "" if ranks else f"{np.sqrt(np.mean((np.array(runs) - truth) ** 2)):.3f}",
            "best linear map": f"{worst(linear, z, ranks):.3f}",
        }
    store.report("flows", pd.DataFrame(rows).T.rename_axis("flow"))
