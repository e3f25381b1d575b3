"""Everything that only a model saved in format 1 needs."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import stats

from scident._keys import FEW_CELLS, MIN_TARGET_CELLS, NOT_ESTIMABLE, OK
from scident._screen import CellTable, Design, FittedDesign
from scident.train import StandIns

from ._fields import DESIGN_KEY

logger = logging.getLogger(__name__)

_LEVEL = 1e-3
_ONLY_COUNTS = "This model is of format 1, and knows its training cells only by their counts"
_LEARNED = ("genes", "labels", "median_size", "levels", "scales", "moments", "reference_width")


class _Pickled:
    """Keeps the arguments and the state that a file gives an object, and does nothing with them."""

    def __init__(self, *arguments: Any):
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_Pickled):
    def build(self) -> np.dtype:
        return np.dtype(str(self.arguments[0])).newbyteorder(self.state[1])


class _Array(_Pickled):
    def build(self) -> np.ndarray:
        _, shape, dtype, fortran, data = self.state
        values = np.array(data, object) if isinstance(data, list) else np.frombuffer(data, dtype.build())
        return values.reshape(shape, order="F" if fortran else "C").copy()


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.build()).item()


# NumPy's own constructors are never called: they would take a file's bytes for pointers to objects.
STAND_INS: StandIns = [
    (_Pickled, "numpy.ndarray"),
    (_Dtype, "numpy.dtype"),
    *((_Array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    (lambda: b"", "builtins.bytes"),
    (_Pickled, "builtins.dict"),
    (lambda _: {}, "collections.defaultdict"),
    # scvi-tools added the parameters of any Pyro model in the same session. They are dropped.
    *(
        (_Pickled, f"torch.distributions.constraints.{name}")
        for name in (
            "_Real",
            "_GreaterThan",
            "_GreaterThanEq",
            "_Interval",
            "_Simplex",
            "_IndependentConstraint",
        )
    ),
    (_Pickled, "pyro.distributions.constraints._SoftplusPositive"),
]


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """Return what a file of format 1 holds, as format 2 would hold it."""
    attributes = _with_arrays(content["attr_dict"])
    registry = attributes["registry_"]
    field = registry["field_registries"][DESIGN_KEY]
    state = field["state_registry"]
    learned = {name: state[name] for name in _LEARNED}
    field["state_registry"] = {"design": _design(state).to_dict(), "size_weights": None, **learned}
    outcome = attributes["outcome_"]
    attributes["splits_"] = [] if outcome is None else [_split(attributes, state)]
    if outcome is not None and state["control"]:
        outcome["perturbations"] = _label_table(state)
    weights = {name: x for name, x in content["model_state_dict"].items() if name != "pyro_param_store"}
    # Format 1 did not say whether the data beside it were its own. They are read, and never removed.
    return {"model_state_dict": weights, "attr_dict": attributes, "with_anndata": None}


def design_of_checkpoint(design: FittedDesign, adata: AnnData) -> FittedDesign:
    """Return the design of a run of format 1: it took labels as typed, and sizes as totals over its genes."""
    typed = {label: int(n) for label, n in design.typed_labels(adata).value_counts().items()}
    return FittedDesign.learn(adata, replace(design, labels=typed), design.genes).with_sizes(adata, None)


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(item) for key, item in value.items()}
    return value.build() if isinstance(value, _Array) else value


def _design(state: dict[str, Any]) -> Design:
    """Format 1 held the roles among the learned values, and left some to be read from those."""
    names = (
        "perturbation_key control layer batch_key size_factor_key allow_fractional_counts guide_key "
        "pair_separator"
    )
    return Design(
        **{name: state[name] for name in names.split()},
        categorical_covariate_keys=[key for key in state["levels"] if key != state["batch_key"]],
        continuous_covariate_keys=list(state["scales"]),
        continuous=state["moments"] is not None,
    )


def _label_table(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the labels' sizes and the confounded ones, and no status."""
    status = {label: FEW_CELLS if n < MIN_TARGET_CELLS else OK for label, n in state["labels"].items()}
    status |= dict.fromkeys(state["confounded"], NOT_ESTIMABLE) | dict.fromkeys(state["control"], "control")
    return {"n_cells": state["labels"], "status": status}


def _split(attributes: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept hashes of the training cells' counts and size factors, and the last split's positions.

    In a query, the hashes are of the reference's cells and the positions of its own.
    """
    parts = [attributes[f"{name}_indices_"] for name in ("train", "validation", "test")]
    return {
        "fingerprints": attributes["outcome_"].pop("trained_on"),
        "training": parts[0],
        "n_cells": sum(len(part) for part in parts if part is not None),
        "labels": state["labels"],
        "query": state["reference_width"] is not None,
    }


def is_its_split(split: dict[str, Any]) -> bool:
    """Say whether a split was recorded in format 1. Saving the model again does not change that."""
    return "fingerprints" in split


def trained_on(split: dict[str, Any], adata: AnnData, design: FittedDesign, cells: CellTable) -> np.ndarray:
    """Mark the training cells, or refuse if there are signs that their counts have changed."""
    found = cells.fingerprints(np.arange(adata.n_obs))
    known = np.isin(found, split["fingerprints"])
    own_cells = design.reference_width is None  # a query's hashes are of its reference's
    if own_cells and _in_recorded_order(split, known):
        rows = split["training"]
        trained = known & ~np.isin(found, found[rows])  # those of an earlier call of train
        trained[rows] = True
        return trained
    if known.all() or np.isin(split["fingerprints"], found).all():
        return known
    if own_cells and _seem_edited(split, adata, design, known):
        raise ValueError(
            f"{_ONLY_COUNTS}, and these seem to have changed. Pass the counts that it was trained on, or "
            "train a new model."
        )
    logger.warning(
        "%s. A training cell whose counts have changed since is taken for a new one.", _ONLY_COUNTS
    )
    return known


def require_same_order(split: dict[str, Any], adata: AnnData, design: FittedDesign, cells: CellTable) -> None:
    """Refuse cells to which the recorded positions do not apply."""
    known = np.isin(cells.fingerprints(np.arange(adata.n_obs)), split["fingerprints"])
    if split["query"] and _has_recorded_labels(split, adata, design):
        logger.warning("This query is of format 1, and cannot tell if its cells have been reordered.")
    elif split["query"] or not _in_recorded_order(split, known):
        raise ValueError(
            "This model is of format 1, and its split is of other cells, or another order, than model.adata "
            "has. Load it with the cells that it was trained on, or use was_trained_on()."
        )


def _in_recorded_order(split: dict[str, Any], known: np.ndarray) -> bool:
    """Say whether the recognised cells are at the training positions, bar chance matches."""
    if len(known) != split["n_cells"]:
        return False
    training = np.isin(np.arange(len(known)), split["training"])
    if known[training].all():
        return True
    table = [[(known & rows).sum(), (~known & rows).sum()] for rows in (training, ~training)]
    # Cells that were only partly reordered would pass the test, but still be recognised elsewhere.
    return not known[~training].any() and stats.fisher_exact(table, alternative="greater").pvalue < _LEVEL


def _seem_edited(split: dict[str, Any], adata: AnnData, design: FittedDesign, known: np.ndarray) -> bool:
    n_held_out = split["n_cells"] - len(split["training"])
    return (known.any() and (~known).sum() > n_held_out) or _has_recorded_labels(split, adata, design)


def _has_recorded_labels(split: dict[str, Any], adata: AnnData, design: FittedDesign) -> bool:
    if adata.n_obs != split["n_cells"] or design.perturbation_key not in adata.obs:
        return False
    recorded = {label: n for label, n in split["labels"].items() if n}
    return design.read_labels(adata).value_counts().to_dict() == recorded
