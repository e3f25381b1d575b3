"""Figures. Each function returns a matplotlib figure, and fits nothing."""

from ._agreement import axis_agreement
from ._perturbations import perturbation_axes
from ._training import training_curves

__all__ = ["axis_agreement", "perturbation_axes", "training_curves"]
