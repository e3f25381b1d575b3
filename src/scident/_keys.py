"""Names that several layers share."""

from typing import Literal

Block = Literal["background", "salient"]
BLOCKS: tuple[Block, Block] = ("background", "salient")

# The column of var that marks the genes to model.
SELECTED = "scident_selected"

# The column of obs with the cell types of a run, and the slot of uns that describes the maps of a key.
CELL_TYPE = "scident_kind"
MAPS = "{}_maps"

# The column of obs that says why a cell has no label, and the sentences in uns that say what was inferred.
EXCLUDED = "scident_excluded"
NOTES = "scident_notes"

# The column of obs with each cell's hashtag, and its words for a cell with several, or with none.
HASHTAG_KEY = "hashtag"
DOUBLET = "doublet"
UNASSIGNED = "unassigned"
# The table in uns of the cells that the pipeline left out of the counts: their lane, cause and number.
ABSENT = "scident_absent"

# The slot of uns with the identifier of each guide's target gene, in the order of uns["guide_targets"].
TARGET_IDS = "guide_target_ids"
# The tables in uns of the genes' places, and of the guides' places and amounts.
GENOME = "scident_genome"
LIBRARY = "scident_library"

# A target with fewer cells than this is listed, and not tested.
MIN_TARGET_CELLS = 10

# Responders closer to the controls than this, in standard deviations, cannot be counted with any precision.
MIN_SEPARATION = 1.5

# The status of a target.
OK = "ok"
HIT = "hit"
NO_EFFECT = "no effect found"
MIX = "change of mix"
FEW_CELLS = "few cells"
FEW_REPLICATES = "few replicates"
NOT_ESTIMABLE = "not estimable"
CONTROL_GUIDE = "control guide"
SHUFFLED = "shuffled labels"

# What a target changed.
WITHIN_TYPES = "within kinds"
ONLY_MIX = "mix"
BOTH = "both"
CANNOT_TELL = "cannot tell"

# Where on the background a target acts.
IN_SOME_CELLS = "depends on the cell"
NO_DIFFERENCE = "no difference found"
THERE = "responding"
ELSEWHERE = "other"
SHIFT = "shift"
NO_SHIFT = "no shift found"

# Reasons to doubt a programme.
UNIDENTIFIED = "not identified"
UNREPEATED = "does not repeat"

# The verdict on a guide.
PHENOTYPE = "has a phenotype"
FAILED = "failed"
UNMEASURED = "own gene not measured"
NEIGHBOUR_FLAG = "moves a neighbouring gene"

# What a gene is to a target that it lies near.
OWN_GENE = "own gene"
NEIGHBOUR = "neighbour"
ELEMENT = "element"

# What became of a target's cells.
LOST = "part of chromosome lost"
NO_LOSS = "no loss found"
DEPLETED = "depleted"
ENRICHED = "enriched"
NO_CHANGE = "no change found"


def obsm_key(key: str, block: str) -> str:
    """Name the slot of a block's embedding.

    >>> obsm_key("scident", "salient")
    'X_scident_salient'
    """
    return f"X_{key}_{block}"


def map_key(key: str, block: str) -> str:
    """Name the slot of a block's two-dimensional map."""
    return f"{obsm_key(key, block)}_map"


def axis_names(n_axes: int, block: Block = "salient") -> list[str]:
    """Name a block's axes.

    >>> axis_names(2)
    ['salient_1', 'salient_2']
    """
    return [f"{block}_{number}" for number in range(1, n_axes + 1)]


def with_caution(name: str, caution: object) -> str:
    """Put the reason to doubt a programme, if there is one, after its name.

    >>> with_caution("salient_3", UNREPEATED), with_caution("salient_1", float("nan"))
    ('salient_3 (does not repeat)', 'salient_1')
    """
    return f"{name} ({caution})" if isinstance(caution, str) else name
