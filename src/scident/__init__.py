"""Separate what a perturbation did from what cells vary in anyway, in single-cell counts."""

from __future__ import annotations

from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import datasets, flows, io, linear, metrics, model, pl, pp, report, tl

__all__ = ["datasets", "flows", "io", "linear", "metrics", "model", "pl", "pp", "report", "tl"]
__version__ = version("scident")


def __getattr__(name: str) -> ModuleType:
    # Subpackages load on first use, so that `scident --help` does not wait for torch.
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"scident has no attribute {name!r}. Its parts are: {', '.join(__all__)}.")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
