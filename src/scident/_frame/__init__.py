"""The frame: how perturbations shift mean expression, in units of cell noise."""

from ._axes import leading, map_to_means, read_out
from ._frame import Frame
from ._summary import Contrasts, Summary

__all__ = ["Contrasts", "Frame", "Summary", "leading", "map_to_means", "read_out"]
