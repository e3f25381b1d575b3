"""Invertible maps from an embedding to a prior, of kinds that the data pin down."""

from ._carry import Carrier, carry
from ._transport import TransportMap
from ._triangular import TriangularFlow

__all__ = ["Carrier", "TransportMap", "TriangularFlow", "carry"]
