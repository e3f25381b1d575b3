"""Analyses of a trained model."""

from ._embed import embed
from ._evaluate import evaluate
from ._stability import Stability, stability

__all__ = ["Stability", "embed", "evaluate", "stability"]
