"""The one owner of a screen's facts: its design, its cells, their strata, and who is compared with whom."""

from ._aims import CIS_DISTANCE, Aims, cis_table, library_of
from ._cells import CellTable
from ._clusters import CONVERTED_RATIO, VARIABLE_GENES, Clusters, principal_axes, variable_genes
from ._contrasts import Contrasts, Reader, Weights
from ._design import Design, control_labels
from ._fitted import FittedDesign
from ._indicators import combinations, dense, membership, one_hot
from ._layout import (
    DEPTH,
    MAX_GROUPS,
    MAX_INFLATION,
    MIN_CONTROL_GUIDES,
    Layout,
    group_labels,
    labelled_rows,
    warn_if_confounded,
)
from ._limits import SAMPLED_CELLS, Need, require_within_limits, room_for_genes
from ._loops import arrays, loop
from ._matching import Matching, Reference
from ._plan import Plan, Unit
from ._replicates import Replicates, label_columns
from ._screen import Screen, column_hash
from ._stream import Stream, expression
from ._whitening import Whitening
