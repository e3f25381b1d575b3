"""How well several embeddings of the same cells agree."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from scident import metrics
from scident._keys import axis_names

_SHUFFLES = 100


def agreement(
    runs: Sequence[np.ndarray], labels: pd.Categorical, control: np.ndarray, rng: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a table of axes and one of perturbations. Each cell has a label, and controls are marked."""
    hit = labels[~control].remove_unused_categories()
    codes = np.full(len(control), len(hit.categories))
    codes[~control] = hit.codes
    by_axis = []
    by_label = []
    # Raw agreement has a meaning for any two runs. Matching and mapping name the axes of the first run.
    for i, j in permutations(range(len(runs)), 2):
        a = runs[i]
        b = runs[j]
        raw = {"raw": b}
        aligned = {"matched": _matched(a, b, ~control), "linear": _mapped(a, b, ~control)} if i == 0 else {}
        versions = raw | aligned
        centred = [(x - _means(x, codes)[codes])[~control] for x in (a, b)]
        per_axis = {
            name: np.diag(metrics.correlations(a[~control], x[~control])) for name, x in versions.items()
        }
        by_axis.append(pd.DataFrame(per_axis | {"within": np.diag(metrics.correlations(*centred))}))
        by_label.append(
            pd.DataFrame(
                {name: _cosines(_shifts(a, codes), _shifts(x, codes)) for name, x in versions.items()}
            )
        )

    first = runs[0]
    axes = pd.concat(by_axis).groupby(level=0).mean()[["raw", "within", "matched", "linear"]]
    axes["spread"] = first[~control].std(axis=0)
    lengths = np.linalg.norm([_shifts(first, rng.permutation(codes)) for _ in range(_SHUFFLES)], axis=2)
    perturbations = pd.concat(by_label).groupby(level=0).mean()
    perturbations["shift"] = np.linalg.norm(_shifts(first, codes), axis=1)
    perturbations["null_shift"] = np.quantile(lengths, 0.95, axis=0)
    perturbations["n_cells"] = np.bincount(hit.codes)
    return axes.set_axis(axis_names(len(axes))), perturbations.set_axis(hit.categories)


def _means(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return pd.DataFrame(values).groupby(codes).mean().to_numpy()


def _shifts(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    means = _means(values, codes)
    return means[:-1] - means[-1]


def _cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(axis=1) / np.maximum(np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1), 1e-300)


def _matched(a: np.ndarray, b: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Reorder and flip the axes of ``b`` to fit ``a``."""
    table = metrics.correlations(a[cells], b[cells])
    rows, columns = linear_sum_assignment(np.abs(table), maximize=True)
    return b[:, columns] * np.sign(table[rows, columns])


def _mapped(a: np.ndarray, b: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Predict ``a`` from ``b`` by least squares."""
    design = np.c_[b, np.ones(len(b))]
    return design @ np.linalg.lstsq(design[cells], a[cells], rcond=None)[0]
