"""The frame: how perturbations shift mean expression, in units of cell noise."""

from ._axes import map_to_means
from ._frame import Frame, by_label
from ._summary import Summary

__all__ = ["Frame", "Summary", "by_label", "map_to_means"]
