"""Reading a screen from the files that users have. Nothing here imports torch, so faults show at once."""

from ._counts import ScreenFile

__all__ = ["ScreenFile"]
