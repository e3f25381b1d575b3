"""Agreement between runs."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

_KINDS = {"raw": "as they are", "matched": "after matching", "linear": "after a linear map"}
_DEAD_SPREAD = 0.1


def axis_agreement(axes: pd.DataFrame) -> Figure:
    """Draw the ``axes`` table of :func:`scident.tl.stability`. Axes that barely vary are faded."""
    if not isinstance(axes, pd.DataFrame):
        raise TypeError(f"axes is a {type(axes).__name__}. Pass scident.tl.stability(...).axes.")
    figure, ax = plt.subplots(figsize=(3.5 + 0.6 * len(axes), 3.2), layout="constrained")
    live = (axes["spread"] >= _DEAD_SPREAD * axes["spread"].max()).to_numpy()
    for offset, (kind, label) in enumerate(_KINDS.items(), start=-1):
        where = np.arange(len(axes)) + 0.27 * offset
        for bar, alive in zip(ax.bar(where, axes[kind], 0.27, label=label), live, strict=True):
            bar.set_alpha(1 if alive else 0.25)
        if f"null_{kind}" in axes:
            ax.plot(where, axes[f"null_{kind}"], "k_", label="shuffled labels" if kind == "raw" else None)
    ax.axhline(0, color="black", linewidth=0.8)
    ax.set_xticks(range(len(axes)), [str(j + 1) for j in range(len(axes))])
    ax.set(xlabel="salient axis", ylabel="correlation between runs", ylim=(None, 1.02))
    figure.legend(loc="outside right upper", frameon=False)
    return figure
