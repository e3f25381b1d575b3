"""The one owner of a screen's facts: its design, its cells, their strata, and who is compared with whom."""

from ._cells import CellTable
from ._design import Design
from ._fitted import FittedDesign
from ._indicators import dense, membership, one_hot
from ._layout import Layout, labelled_rows
from ._limits import require_within_limits
from ._matching import Matching
from ._screen import Screen
from ._stream import Stream, expression
from ._whitening import Whitening

__all__ = [
    "CellTable",
    "Design",
    "FittedDesign",
    "Layout",
    "Matching",
    "Screen",
    "Stream",
    "Whitening",
    "dense",
    "expression",
    "labelled_rows",
    "membership",
    "one_hot",
    "require_within_limits",
]
