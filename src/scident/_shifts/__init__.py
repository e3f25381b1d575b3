"""The linear algebra of the frame: how perturbations shift mean expression, in units of cell noise."""

from ._axes import Axes, find_axes, map_to_means
from ._summary import Summary, expression

__all__ = ["Axes", "Summary", "expression", "find_axes", "map_to_means"]
