"""Names that several layers share."""

from typing import Literal

Block = Literal["background", "salient"]
BLOCKS: tuple[Block, Block] = ("background", "salient")

# The column of var that marks the genes to model.
SELECTED = "scident_selected"


def obsm_key(key: str, block: Block) -> str:
    """Name the slot of a block's embedding.

    >>> obsm_key("scident", "salient")
    'X_scident_salient'
    """
    return f"X_{key}_{block}"


def axis_names(n_axes: int, block: Block = "salient") -> list[str]:
    """Name a block's axes.

    >>> axis_names(2)
    ['salient_1', 'salient_2']
    """
    return [f"{block}_{number}" for number in range(1, n_axes + 1)]
