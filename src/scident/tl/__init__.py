"""Analyses of a trained model."""

from ._embed import embed
from ._evaluate import evaluate

__all__ = ["embed", "evaluate"]
