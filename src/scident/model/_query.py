"""A second screen on the axes of the first."""

from __future__ import annotations

import logging
import os
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from torch import Tensor

from scident._arguments import listing
from scident._counts import count_matrix
from scident._keys import MIN_TARGET_CELLS
from scident._labels import clean_labels, obs_column
from scident._screen import CellTable, Design, FittedDesign, one_hot
from scident.train import seeded

from ._outputs import posterior_means
from ._panel import Panel
from ._setup import fit_design, label_table, training_cells

if TYPE_CHECKING:
    from ._mococvae import MOCOcVAE

logger = logging.getLogger(__name__)

_MIN_SHARED = 0.5
_FIXED_ROLES = ("categorical_covariate_keys", "continuous_covariate_keys", "continuous")

Model = TypeVar("Model", bound="MOCOcVAE")


def map_query(
    cls: type[Model], adata: AnnData, reference: Model | str | os.PathLike[str], setup: dict[str, Any]
) -> Model:
    """Return a model of ``adata`` with the reference's encoders."""
    if isinstance(reference, str | os.PathLike):
        reference = cls.load(reference, adata=False)
    if not isinstance(reference, cls):
        raise TypeError(f"reference_model is a {type(reference).__name__}. Pass a {cls.__name__}.")
    outcome = reference._outcome()
    old = reference.design
    arguments = _arguments(adata, old.keywords, old, setup)
    kept = _shared_genes(adata, old)
    own = fit_design(adata, Design(**arguments), [old.genes[j] for j in kept])
    if own.batch_key and (
        known := [x for x in own.levels[own.batch_key] if x in _levels(old, own, own.batch_key)]
    ):
        logger.warning(
            "The lanes %s are taken to be the reference's. Rename them if they are new.", listing(known)
        )
    source = deepcopy(reference.module).cpu()
    with seeded(0):
        panel = Panel(source, old, kept)
        # Size weights allow for missing genes by themselves. A plain total does not.
        is_total = old.size_weights is None and old.size_factor_key is None and not old.continuous
        share = panel.share_of_counts() if is_total else 1.0
        design = _merged(old, own, kept, share, source.decoder.first.out_features)
        cells, rows = training_cells(adata, design, None)
        state = panel.state(cells.size[rows])

    cls._enrol(adata, own.keywords, design)
    model = cls(adata, **_settings(reference, design, kept))
    model.module.load_state_dict(_grown(state, model.module.state_dict(), old, design))
    model.module.eval()
    model.is_trained_ = True
    model.splits_ = reference.splits_
    model.frame_ = deepcopy(reference.frame_)
    sizes = outcome["training_sizes"] + [0] * (len(design.labels) - len(old.labels))
    model.outcome_ = deepcopy(outcome) | {
        "training_sizes": sizes,
        "perturbations": label_table(adata, own),
    }
    _centre(model, cells, rows, len(old.labels))
    model.module.to(reference.module.device)
    return model


def _centre(model: MOCOcVAE, cells: CellTable, rows: np.ndarray, n_old_labels: int) -> None:
    """Put the controls of each new level at zero, and each new label's prior at its cells."""
    module = model.module
    salient = posterior_means(model.module, cells, rows)[1]
    control = cells.control[rows]
    new = ~module.decoder.fixed_levels.numpy()
    if new.any():
        codes = cells.categories[rows] + module.decoder.first_level.numpy()
        member = reduce(add, (one_hot(column, len(new)) for column in codes.T))
        usable = new & (member[control].getnnz(axis=0) >= MIN_TARGET_CELLS)
        if (new & ~usable).any():
            logger.warning(
                "These new lanes or levels have under %d controls, and are not centred on them: %s.",
                MIN_TARGET_CELLS,
                listing(np.concatenate(list(model.design.levels.values()))[new & ~usable].tolist()),
            )
        matched = member[control][:, usable]
        offsets = np.linalg.pinv((matched.T @ matched).toarray()) @ (matched.T @ salient[control])
        module.level_offsets[usable] = torch.from_numpy(offsets).float()
        salient = salient - member[:, usable] @ offsets
    if model.salient_prior not in ("standard", "mixture"):
        means = pd.DataFrame(salient[~control]).groupby(cells.labels[rows][~control]).mean()
        means = means[means.index >= n_old_labels]
        module.prior.fixed_mean[means.index.tolist()] = torch.tensor(means.to_numpy()).float()


def _arguments(
    adata: AnnData, saved: dict[str, Any], old: FittedDesign, setup: dict[str, Any]
) -> dict[str, Any]:
    """Return the reference's setup, with what differs."""
    if refused := [name for name in setup if name not in saved or name in _FIXED_ROLES]:
        free = [name for name in saved if name not in _FIXED_ROLES]
        raise ValueError(f"A query cannot set {listing(refused)}. It can set {', '.join(free)}.")
    arguments = saved | setup
    count_matrix(adata, arguments["layer"])
    if old.batch_key is not None and arguments["batch_key"] is None:
        raise ValueError("The reference has a batch_key, so the query needs one. One new lane may fill it.")
    if (arguments["size_factor_key"] is None) != (old.size_factor_key is None):
        raise ValueError(
            f"The reference has size_factor_key={old.size_factor_key!r}. The query must measure depth alike."
        )
    if "control" not in setup:
        labels = clean_labels(obs_column(adata, "perturbation_key", arguments["perturbation_key"]))
        arguments["control"] = [name for name in old.control if name in labels.categories] or old.control
    return arguments


def _shared_genes(adata: AnnData, old: FittedDesign) -> np.ndarray:
    genes = pd.Index(old.genes)
    present = genes.isin(adata.var_names.astype(str))
    lacking = listing(genes[~present])
    found = f"adata has {present.sum()} of the reference's {len(genes)} genes, and lacks {lacking}"
    if present.mean() < _MIN_SHARED:
        raise ValueError(f"{found}. A query needs half of them. Do both name their genes alike?")
    if not present.all():
        logger.warning("%s. What those add to the latents is predicted from the others.", found)
    return np.flatnonzero(present)


def _merged(old: FittedDesign, own: FittedDesign, kept: np.ndarray, share: float, width: int) -> FittedDesign:
    """Return the query's design, with the reference's scales, and its labels and levels first."""
    if clash := [label for label in own.control if label in old.perturbations]:
        raise ValueError(f"The controls {listing(clash)} are perturbations in the reference. Rename them.")
    return replace(
        own,
        labels=dict.fromkeys(old.labels, 0) | own.labels,
        control=list(dict.fromkeys(old.control + own.control)),
        levels={key: list(dict.fromkeys(_levels(old, own, key) + own.levels[key])) for key in own.levels},
        scales=old.scales,
        median_size=old.median_size * share,
        moments=None if old.moments is None else np.array(old.moments)[:, kept].tolist(),
        reference_width=width,
        size_weights=old.size_weights,
    )


def _levels(old: FittedDesign, design: FittedDesign, key: str) -> list[str]:
    """Return the reference's levels of one of the query's covariates."""
    return old.levels.get(old.batch_key or "" if key == design.batch_key else key, [])


def _settings(reference: MOCOcVAE, design: FittedDesign, kept: np.ndarray) -> dict[str, Any]:
    saved = reference.init_params_
    settings = saved["non_kwargs"] | saved["kwargs"]["objective"]
    if settings["nb_shape"] is not None:
        settings["nb_shape"] = np.array(settings["nb_shape"])[kept]
    if isinstance(means := settings["salient_prior"], dict):
        zeros = [0.0] * settings["n_salient_latent"]
        settings["salient_prior"] = dict.fromkeys(design.perturbations, zeros) | means
    return settings


def _grown(
    state: dict[str, Tensor], fresh: dict[str, Tensor], old: FittedDesign, design: FittedDesign
) -> dict[str, Tensor]:
    """Put the reference's rows into the larger tables of labels and levels."""
    by_level = ["decoder.level_effects", "level_offsets", "reader.levels"]
    if "reader.levels" in state:
        fresh = fresh | {
            name: x for name, x in state.items() if name.startswith(("reader.", "head.programmes"))
        }
        fresh["reader.levels"] = torch.zeros_like(fresh["decoder.fixed_levels"])
    own = [*by_level, "decoder.first_level", "decoder.fixed_levels"]
    grown = {name: value if name in own else state[name] for name, value in fresh.items()}
    for name in (name for name in fresh if name.startswith("prior.")):
        grown[name] = torch.zeros_like(fresh[name])
        grown[name][: len(old.labels)] = state[name][:-1]
    source = 0
    for start, (key, levels) in zip(
        fresh["decoder.first_level"].tolist(), design.levels.items(), strict=True
    ):
        n = len(_levels(old, design, key))
        for name in state.keys() & by_level:
            grown[name][start : start + n] = state[name][source : source + n]
        effects = grown["decoder.level_effects"]
        new = slice(start + n, start + len(levels))
        effects[new] = effects[start : start + n].sum(0) / max(n, 1)
        grown["decoder.fixed_levels"][new] = False
        source = source + n
    return grown
