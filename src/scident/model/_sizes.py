"""How many latent axes the data need."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from scident._frame import Frame
from scident._keys import BLOCKS, axis_names

from ._probe import DEAD_VARIANCE

_SHARE = 0.95


@dataclass(frozen=True, repr=False)
class LatentSizes:
    """Sizes to refit with, read from a fit that had axes to spare.

    Attributes
    ----------
    n_background_latent, n_salient_latent
        The fewest axes that give 95% of the block's gain. Every axis of the frame is kept.
    axes
        For each axis: its ``block``, its ``gain``, which is the held-out log likelihood per cell that is
        lost when it is held constant, and whether it is ``needed``.
    too_small
        The blocks that had no axis to spare, and so may need more than this fit could show.
    """

    n_background_latent: int
    n_salient_latent: int
    axes: pd.DataFrame
    too_small: list[str]

    def __repr__(self) -> str:
        more = [
            f"The {block} block had no axis to spare: refit with a larger one." for block in self.too_small
        ]
        sizes = f"n_background_latent={self.n_background_latent}, n_salient_latent={self.n_salient_latent}"
        return "\n".join([sizes, *more])


def suggest_sizes(probed: dict[str, Any], n_salient: int, frame: Frame | None) -> LatentSizes:
    """Choose sizes from each axis's held-out gain."""
    sizes = dict(zip(BLOCKS, [len(probed["gain"]) - n_salient, n_salient], strict=True))
    names = [name for block in BLOCKS for name in axis_names(sizes[block], block)]
    axes = pd.DataFrame({"block": np.repeat(BLOCKS, list(sizes.values())), "gain": probed["gain"]}, names)
    useful = axes["gain"].clip(lower=0).where(np.array(probed["variance"]) >= DEAD_VARIANCE, 0)
    by_block = useful.sort_values(ascending=False).groupby(axes["block"])
    axes["needed"] = (by_block.cumsum() - useful)[names] < _SHARE * by_block.transform("sum")[names]
    axes.loc[[] if frame is None else frame.means.columns, "needed"] = True
    needed = axes.groupby("block")["needed"].sum()
    return LatentSizes(
        n_background_latent=max(1, int(needed["background"])),
        n_salient_latent=max(1, int(needed["salient"])),
        axes=axes,
        too_small=[block for block in BLOCKS if needed[block] == sizes[block]],
    )
