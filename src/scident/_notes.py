"""The record of what was inferred."""

from anndata import AnnData

from scident._keys import NOTES


def add_notes(adata: AnnData, *sentences: str) -> None:
    """Record what was inferred, once each."""
    if sentences:
        adata.uns[NOTES] = list(dict.fromkeys([*map(str, adata.uns.get(NOTES, [])), *sentences]))
