"""The frame: the programmes that perturbations switch, as axes in units of cell noise."""

from ._axes import map_to_means
from ._cell_types import CellTypes
from ._dose_means import means_on_curves
from ._factors import MIN_ERRORS, Factors, regress
from ._fitting import fit_frame, fit_principal_axes, fit_to_labels, fit_to_states
from ._frame import MAX_AXES, Frame, by_label
from ._overfit import Overfit
from ._search import MIN_SHARE, SURE
from ._summary import Summary
