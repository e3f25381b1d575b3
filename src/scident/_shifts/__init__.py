"""The linear algebra of the frame: how perturbations shift mean expression, in units of cell noise."""

from ._axes import Axes, find_axes, leading, map_to_means, read_out
from ._stream import Stream, expression
from ._summary import Contrasts, Summary, one_hot
from ._whitening import Whitening

__all__ = [
    "Axes",
    "Contrasts",
    "Stream",
    "Summary",
    "Whitening",
    "expression",
    "find_axes",
    "leading",
    "map_to_means",
    "one_hot",
    "read_out",
]
