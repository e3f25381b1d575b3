"""The contrastive model of Lopez et al. 2024, run forwards with known latents."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from scident._arguments import require_at_least, require_choice, require_whole

_WIDTH = 40
_DEPTH = 4
_SLOPE = 0.2
_COUNT_SCALE = 20.0
_NB_SHAPE = 10.0
_GAUSSIAN_SD = 0.1


def simulate(
    *,
    n_control: int = 5000,
    n_perturbed: int = 5000,
    n_genes: int = 150,
    n_background_latent: int = 5,
    n_salient_latent: int = 5,
    noise: Literal["poisson", "nb", "gaussian"] = "poisson",
    environments: ArrayLike | None = None,
    background_shift: ArrayLike | None = None,
    seed: int = 0,
) -> AnnData:
    """Simulate cells with known background and salient latents, to see whether a model recovers them.

    The latents are Gaussian, and controls have a salient latent of zero. A random four-layer LeakyReLU
    network turns them into genes. Its hidden layers are 40 wide and all its weights are orthonormal, so
    different latents always give different outputs. The outputs are centred for each gene and scaled to an
    overall variance of 1, and the mean count is 20 times their softplus.

    Parameters
    ----------
    n_control, n_perturbed, n_genes, n_background_latent, n_salient_latent
        The sizes. There must be 40 genes or more, and 40 latent axes or fewer.
    noise
        Poisson counts, negative binomial counts of shape 10, or the network's outputs plus Gaussian
        noise of standard deviation 0.1.
    environments
        The salient mean of each perturbation, shape ``(n_perturbations, n_salient_latent)``. They are
        labelled ``env0``, ``env1``, ... and share the perturbed cells evenly. If ``None``, there is one
        perturbation, ``perturbed``, with mean zero.
    background_shift
        A shift of the background mean in perturbed cells, shape ``(n_background_latent,)``. This breaks
        the model's assumption that both groups share one background.
    seed
        Seeds the network and the cells.

    Returns
    -------
    An AnnData with ``obs["perturbation"]``; ``obs["size_factor"]``, which is 1 since depth does not
    vary; the latents in ``obsm["true_background"]`` and ``obsm["true_salient"]``; and each
    perturbation's salient mean in ``uns["true_means"]``.

    Examples
    --------
    >>> simulate(n_control=20, n_perturbed=30).shape
    (50, 150)
    """
    require_choice("noise", noise, ("poisson", "nb", "gaussian"))
    p, q = n_background_latent, n_salient_latent
    require_at_least(
        1, n_control=n_control, n_perturbed=n_perturbed, n_background_latent=p, n_salient_latent=q
    )
    require_at_least(_WIDTH, n_genes=n_genes)
    if p + q > _WIDTH:
        raise ValueError(f"The two latent sizes add up to {p + q}; an injective network allows {_WIDTH}.")
    means = np.zeros((1, q)) if environments is None else np.asarray(environments, float)
    if means.ndim != 2 or means.shape[1] != q or not len(means):
        raise ValueError(f"environments has shape {means.shape}; give one row of {q} means per perturbation.")
    shift = np.zeros(p) if background_shift is None else np.asarray(background_shift, float)
    if shift.shape != (p,):
        raise ValueError(f"background_shift has shape {shift.shape}; give {p} values.")
    labels = ["perturbed"] if environments is None else [f"env{i}" for i in range(len(means))]

    rng = np.random.default_rng(seed)
    weights = _network(rng, p + q, n_genes)
    n_cells = n_control + n_perturbed
    environment = np.arange(n_perturbed) % len(means)
    background = rng.normal(size=(n_cells, p))
    background[n_control:] += shift
    salient = np.vstack([np.zeros((n_control, q)), means[environment] + rng.normal(size=(n_perturbed, q))])

    observed = _observe(rng, np.hstack([background, salient]), weights, noise)
    codes = np.r_[np.zeros(n_control, int), environment + 1]
    return AnnData(
        observed.astype(np.float32),
        obs=pd.DataFrame(
            {"perturbation": pd.Categorical.from_codes(codes, ["control", *labels]), "size_factor": 1.0},
            index=[f"cell{i}" for i in range(n_cells)],
        ),
        var=pd.DataFrame(index=[f"gene{i}" for i in range(n_genes)]),
        obsm={"true_background": background, "true_salient": salient},
        uns={"true_means": pd.DataFrame(means, index=labels, columns=[f"salient_{j + 1}" for j in range(q)])},
    )


def simulate_groups(
    *,
    n_groups: int = 3,
    n_cells: int = 3000,
    n_genes: int = 150,
    n_shared_latent: int = 5,
    n_private_latent: int = 3,
    noise: Literal["poisson", "nb", "gaussian"] = "poisson",
    seed: int = 0,
) -> AnnData:
    """Simulate groups of cells with no control, for :class:`~scident.model.MultiGroupVAE`.

    Each group has ``n_cells`` cells, from the network of :func:`simulate`. Some latents are shared by all
    groups, and each group has private ones too.

    Returns
    -------
    An AnnData with ``obs["group"]`` and ``obs["size_factor"]``, the shared latents in
    ``obsm["true_shared"]``, and each cell's own private latents in ``obsm["true_private"]``.
    """
    require_choice("noise", noise, ("poisson", "nb", "gaussian"))
    p, q = n_shared_latent, n_private_latent
    require_whole(1, n_groups=n_groups, n_cells=n_cells, n_shared_latent=p, n_private_latent=q)
    require_whole(_WIDTH, n_genes=n_genes)
    if p + n_groups * q > _WIDTH:
        raise ValueError(
            f"The blocks add up to {p + n_groups * q} axes; an injective network allows {_WIDTH}."
        )
    rng, group = np.random.default_rng(seed), np.repeat(np.arange(n_groups), n_cells)
    weights = _network(rng, p + n_groups * q, n_genes)
    shared, private = (rng.normal(size=(len(group), size)) for size in (p, q))
    blocks = [private * (group == g)[:, None] for g in range(n_groups)]
    obs = {
        "group": pd.Categorical.from_codes(group, [f"group{g}" for g in range(n_groups)]),
        "size_factor": 1.0,
    }
    return AnnData(
        _observe(rng, np.hstack([shared, *blocks]), weights, noise).astype(np.float32),
        obs=pd.DataFrame(obs, index=[f"cell{i}" for i in range(len(group))]),
        var=pd.DataFrame(index=[f"gene{i}" for i in range(n_genes)]),
        obsm={"true_shared": shared, "true_private": private},
    )


def _network(rng: np.random.Generator, n_latent: int, n_genes: int) -> list[np.ndarray]:
    widths = [n_latent, *[_WIDTH] * (_DEPTH - 1), n_genes]
    return [np.linalg.qr(rng.normal(size=(widths[i + 1], widths[i])))[0] for i in range(_DEPTH)]


def _observe(
    rng: np.random.Generator, values: np.ndarray, weights: list[np.ndarray], noise: str
) -> np.ndarray:
    for weight in weights[:-1]:
        values = values @ weight.T
        values = np.maximum(values, _SLOPE * values)
    values = values @ weights[-1].T
    values -= values.mean(axis=0)
    values /= values.std()

    if noise == "gaussian":
        return values + rng.normal(0, _GAUSSIAN_SD, values.shape)
    rate = _COUNT_SCALE * np.logaddexp(0, values)
    return rng.poisson(rate if noise == "poisson" else rng.gamma(_NB_SHAPE, rate / _NB_SHAPE))
