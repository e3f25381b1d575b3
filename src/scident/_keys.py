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
