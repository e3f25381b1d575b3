"""A row for each cell, for programs that do not read h5ad files."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from scident._keys import BLOCKS, CELL_TYPE, EXCLUDED, axis_names, map_key, obsm_key

if TYPE_CHECKING:
    from ._results import Results


def cell_table(results: Results) -> pd.DataFrame | None:
    """Return each cell's labels, response and coordinates. The user's other annotations stay out of it."""
    adata = results.adata
    design = results.design
    if adata is None or design is None or results.labels is None:
        return None
    cells = results.responders.cells
    found = {"perturbation": results.labels}
    found |= {f"response_{name}": cells[name] for name in ("score", "probability")}
    found["responder"] = cells["responder"].astype("boolean").where(cells["probability"].notna())
    if results.programmes is not None and results.programmes.cells is not None:
        found |= {f"activity_{name}": x for name, x in results.programmes.cells.items()}
    table = pd.DataFrame({name: x.array for name, x in found.items()}, results.labels.index)
    if not table.index.equals(adata.obs_names):  # cells were dropped or sorted since
        table = table[~table.index.duplicated(keep=False)].reindex(adata.obs_names)

    keys = {"guide": design.guide_key, "cell_type": design.cell_type_key or CELL_TYPE, "left_out": EXCLUDED}
    columns = {"cell": adata.obs_names, "perturbation": table.pop("perturbation").array}
    columns |= {name: adata.obs[key].array for name, key in keys.items() if key in adata.obs}
    columns |= {name: x.array for name, x in table.items()}
    for block in BLOCKS:
        if (values := adata.obsm.get(obsm_key("scident", block))) is not None:
            columns |= zip(axis_names(values.shape[1], block), np.transpose(values), strict=True)
        if (places := adata.obsm.get(map_key("scident", block))) is not None:
            columns |= zip((f"{block}_map_x", f"{block}_map_y"), np.transpose(places), strict=True)
    return pd.DataFrame(columns)
