"""One self-contained HTML page of a screen's results."""

from ._page import write
from ._results import Results

__all__ = ["Results", "write"]
