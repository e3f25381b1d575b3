"""Everything that only a model saved in format 1 needs."""

from __future__ import annotations

from typing import Any

import numpy as np

from scident._keys import FEW_CELLS, MIN_TARGET_CELLS, NOT_ESTIMABLE, OK
from scident._screen import Design
from scident.train._archive import StandIns

from ._fields import DESIGN_KEY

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
    field["state_registry"] = {"design": _design(state).to_dict()} | {name: state[name] for name in _LEARNED}
    outcome = attributes["outcome_"]
    if outcome is not None and state["control"]:
        outcome["perturbations"] = _label_table(state)
    weights = {name: x for name, x in content["model_state_dict"].items() if name != "pyro_param_store"}
    # Format 1 did not say whether the data beside it were its own.
    return {"model_state_dict": weights, "attr_dict": attributes, "with_anndata": True}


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
