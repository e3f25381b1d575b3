"""The results of a screen: their page, their tables and their folder."""

from ._page import write
from ._results import Results
from ._verdict import Verdict

__all__ = ["Results", "Verdict", "write"]
