"""Reading and writing screens, whose counts may stay on disk."""

from ._h5ad import backing_files, read_backed, write_h5ad

__all__ = ["backing_files", "read_backed", "write_h5ad"]
