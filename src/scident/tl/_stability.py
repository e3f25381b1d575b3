"""Does the salient block repeat?"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from scident._arguments import require_choice, require_fraction, require_whole
from scident._keys import SELECTED
from scident._labels import Labels
from scident._selection import Cells, cell_positions, embedding

from ._agreement import agreement
from ._inputs import is_model, read_roles

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

_MIN_CELLS = 3


@dataclass(frozen=True)
class Stability:
    """Agreement between runs, from -1 to 1.

    ``raw`` compares axis j with axis j as they are, over all pairs of runs. ``matched`` first reorders and
    flips another run's axes to fit the first run's, and ``linear`` allows it any linear map.

    Attributes
    ----------
    axes
        Pearson correlations over perturbed cells. ``within`` is ``raw`` with each label's mean removed.
        ``spread`` is the axis's standard deviation: agreement on a dead axis means nothing. After refits
        with shuffled labels, their agreement is in ``null_raw`` and its siblings.
    perturbations
        Cosines between a label's mean shifts from the controls. ``shift`` is its length, and ``null_shift``
        the length that 95% of shuffled labels stay under. A shorter shift is noise, however well it repeats.
    """

    axes: pd.DataFrame
    perturbations: pd.DataFrame


def stability(
    adata: AnnData,
    model: MOCOcVAE | Sequence[ArrayLike | str],
    *,
    over: Literal["seeds", "halves"] = "seeds",
    n_runs: int | None = None,
    test_size: float = 0.3,
    null: bool = True,
    perturbation_key: str | None = None,
    control: Labels | None = None,
    indices: Cells = None,
    train_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Stability:
    """Refit a model several times, and measure how well its salient block repeats on cells that no fit saw.

    Parameters
    ----------
    adata
        The screen.
    model
        A model, trained or not, whose settings are refitted; it is not changed. Or two or more embeddings
        of ``adata`` from any tool, as arrays or ``obsm`` keys, which are compared as they are.
    over
        Refit with other ``"seeds"`` on the same cells, or also on two disjoint ``"halves"`` of them. Under
        the fixed prior each half finds its own frame; supply one to ask about a lab that shares yours.
    n_runs
        How many seeds; 3 by default.
    test_size
        Share of each label's cells to keep out of every fit.
    null
        Also fit twice with the labels shuffled within batch.
    perturbation_key, control
        For plain embeddings, as in ``setup_anndata``.
    indices
        The cells to use. With embeddings from a tool that saw the labels, pass its held-out cells.
    train_kwargs
        Passed to :meth:`MOCOcVAE.train`.
    seed
        Seeds the split, the shuffles and the runs' own seeds.
    """
    require_choice("over", over, ("seeds", "halves"))
    require_fraction(test_size=test_size)
    rng = np.random.default_rng(seed)
    _, labels, is_control = read_roles(adata, model, perturbation_key, control)
    rows = np.unique(cell_positions(adata.obs_names, indices))
    rows = rows[labels.codes[rows] >= 0]

    if not is_model(model):
        if over != "seeds" or n_runs is not None or train_kwargs:
            raise ValueError("over, n_runs and train_kwargs refit a model, and have no effect on embeddings.")
        runs = [embedding(adata, values)[rows] for values in ([model] if isinstance(model, str) else model)]
        if len(runs) < 2 or len({run.shape for run in runs}) > 1:
            raise ValueError(f"Pass two or more embeddings of one shape, not {[run.shape for run in runs]}.")
        _require_cells(is_control[rows])
        return Stability(*agreement(runs, labels[rows], is_control[rows], rng))

    if over == "halves" and n_runs not in (None, 2):
        raise ValueError("over='halves' makes two runs. Leave n_runs out.")
    n_runs = 3 if n_runs is None else n_runs
    require_whole(2, n_runs=n_runs)
    shuffled = rng.permutation(rows)
    by_label = shuffled[np.argsort(labels.codes[shuffled], kind="stable")]
    is_test = np.diff(np.floor(np.arange(len(rows) + 1) * test_size)) > 0
    test = np.sort(by_label[is_test])
    rest = by_label[~is_test]
    _require_cells(is_control[test])
    parts = [rest[::2], rest[1::2]] if over == "halves" else [rest] * n_runs

    def compare(order: np.ndarray, parts: list[np.ndarray]) -> tuple[pd.DataFrame, pd.DataFrame]:
        runs = [_refit(adata, model, labels[order], part, test, rng, train_kwargs or {}) for part in parts]
        return agreement(runs, labels[order][test], is_control[order][test], rng)

    order = np.arange(adata.n_obs)
    axes, perturbations = compare(order, parts)
    if null:
        # Shuffling inside each part keeps its numbers of cells per label.
        role = np.isin(rows, test) + 2 * np.isin(rows, parts[0])
        strata = np.c_[model.design.read(adata, rows).categories[rows], role]
        order[rows[np.lexsort(strata.T)]] = rows[np.lexsort([rng.random(len(rows)), *strata.T])]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is no salient signal")
            axes = axes.join(compare(order, parts[:2])[0].add_prefix("null_"))
    return Stability(axes, perturbations)


def _require_cells(is_control: np.ndarray) -> None:
    if min(is_control.sum(), (~is_control).sum()) < _MIN_CELLS:
        raise ValueError(
            f"Agreement needs {_MIN_CELLS} or more controls, and as many perturbed cells, to be measured on. "
            "Check indices and test_size."
        )


def _refit(
    adata: AnnData,
    model: MOCOcVAE,
    labels: pd.Categorical,
    training: np.ndarray,
    test: np.ndarray,
    rng: np.random.Generator,
    train_kwargs: Mapping[str, Any],
) -> np.ndarray:
    """Train the model's settings afresh, on an AnnData of its own that shares the counts."""
    design = model.design
    design.columns(adata)
    obs = adata.obs.copy()
    obs[design.perturbation_key] = labels
    var = pd.DataFrame({SELECTED: adata.var_names.isin(design.genes)}, adata.var_names)
    own = AnnData(adata.X if design.layer is None else adata.layers[design.layer], obs, var)
    type(model).setup_anndata(own, **model.registry["setup_args"] | {"layer": None})
    settings: dict[str, Any] = model.settings | {"seed": int(rng.integers(2**31))}
    fresh = type(model)(own, **settings)
    fresh.train(indices=training, **train_kwargs)
    fresh.deregister_manager(own)
    return np.asarray(fresh.get_latent_representation(indices=test), float)
