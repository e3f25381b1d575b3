"""Reading and writing screens, whose counts may stay on disk."""

from ._h5ad import read_backed, write_h5ad

__all__ = ["read_backed", "write_h5ad"]
