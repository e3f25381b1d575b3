"""The results of a screen: their page, their tables and their folder."""

from ._page import write
from ._record import Record
from ._results import Results
from ._verdict import Verdict

__all__ = ["Record", "Results", "Verdict", "write"]
