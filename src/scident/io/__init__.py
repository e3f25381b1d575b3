"""Reading and writing screens, whose counts may stay on disk."""

from ._gene_sets import read_gene_sets
from ._genome import add_genome
from ._graph import write_graph
from ._guide_table import add_library
from ._h5ad import backing_files, read_backed, write_h5ad
from ._samples import add_samples
from ._screen_files import read_screen

__all__ = [
    "add_genome",
    "add_library",
    "add_samples",
    "backing_files",
    "read_backed",
    "read_gene_sets",
    "read_screen",
    "write_graph",
    "write_h5ad",
]
