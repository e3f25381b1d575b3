"""The results of a screen: their page, their tables and their folder."""

from ._page import write
from ._results import Results

__all__ = ["Results", "write"]
