"""A network, as a file for other programs."""

from __future__ import annotations

import os

import pandas as pd

from scident._files import new_file


def write_graph(edges: pd.DataFrame, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Save the table of :func:`scident.tl.network` as a directed graph in GraphML.

    Cytoscape opens it with *File, Import, Network from File*, and networkx with ``read_graphml``. Each edge
    has the table's columns. Where two targets aim at one gene, the more significant edge is kept.
    """
    import networkx

    ends = ["regulator", "gene"]
    edges = edges.sort_values("pvalue").drop_duplicates(ends).astype(object)
    # XML cannot hold control characters.
    edges = edges.map(lambda x: "".join(filter(str.isprintable, x)) if isinstance(x, str) else x)
    graph = networkx.from_pandas_edgelist(edges, *ends, edge_attr=True, create_using=networkx.DiGraph)
    networkx.set_node_attributes(graph, {name: name for name in graph}, "name")
    with new_file(path, overwrite) as file:
        networkx.write_graphml(graph, file)
