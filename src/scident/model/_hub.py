"""A model as a folder for scvi-hub."""

from __future__ import annotations

import json
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from anndata import AnnData

from scident._files import staged
from scident.io import read_backed

if TYPE_CHECKING:
    from ._base import ScreenModel

_FILES = ("model.pt", "adata.h5ad", "README.md", "_scvi_required_metadata.json")
_CARD = """# {name}

{description}

A `scident.model.{name}` of {n_genes:,} genes and {n_labels:,} labels, after {n_steps:,} steps of training.
The folder holds no cell's counts. `model.pt` holds tensors and plain data, and scident runs no code from it.

```python
import scident

model = scident.model.{name}.load("this_folder")
```

## Setup

{setup}

## Versions

{versions}
"""


def save_for_hub(
    model: ScreenModel, dir_path: str | os.PathLike[str], *, description: str, license: str, overwrite: bool
) -> None:
    """Write the model, its card and its metadata, and no cell."""
    from huggingface_hub import ModelCardData
    from scvi.hub import HubMetadata

    folder = Path(dir_path).expanduser()
    name = type(model).__name__
    design = model.design
    for path in (folder / file for file in _FILES):
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists. Pass overwrite=True, or choose another folder.")
    if (data := folder / "adata.h5ad").exists() and read_backed(data).n_obs:
        raise FileExistsError(f"{data} holds cells, which would be lost. Choose another folder.")
    versions = {package: version(package) for package in ("scident", "scvi-tools", "anndata", "torch")}
    header = ModelCardData(
        license=license, library_name="scvi-tools", tags=["biology", "single-cell", "scident"]
    )
    card = _CARD.format(
        name=name,
        description=re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", description),
        n_genes=len(design.genes),
        n_labels=len(design.labels),
        n_steps=model._outcome()["n_steps"],
        setup=_verbatim(model.registry_["setup_args"]),
        versions=_verbatim(versions),
    )
    with staged(folder) as scratch:
        model.save(scratch)
        # The hub loads no model without an AnnData beside it.
        AnnData(var=pd.DataFrame(index=design.genes)).write_h5ad(scratch / "adata.h5ad")
        (scratch / "README.md").write_text(f"---\n{header.to_yaml()}\n---\n\n{card}", encoding="utf-8")
        metadata = HubMetadata(versions["scvi-tools"], versions["anndata"], name, None, "scident.model")
        metadata.save(str(scratch / _FILES[3]))


def _verbatim(values: dict) -> str:
    """Return an indented block, which no value can end, since JSON keeps each on one line."""
    return "\n".join(f"    {key}: {json.dumps(value, default=str)}" for key, value in values.items())
