"""What each perturbation did, from the counts. Nothing here reads a model's weights."""

from ._abundance import Composition, composition
from ._background import Encoder, background_genes, centred, evenly_deep
from ._composition_share import composition_share
from ._confounders import confounders
from ._contrasts import Change, Contrasted, Term, scaled, status_of
from ._differences import Differences, agreement, differences, heterogeneity, root_mean_square, strengths
from ._directions import LabelSums, leading, read_out
from ._dose_drugs import BRACKETED, CURVE_COLUMNS, NO_TREND, NOT_BRACKETED, DoseStudy, Drug
from ._effects import Effects, Fitted
from ._engine import Engine
from ._fitness import fitness
from ._gradients import Gradients
from ._guides import evidence_without, guide_evidence, target_evidence
from ._heterogeneity import MIN_CELLS, MIN_REPLICATES, Region, find_region, region_entries
from ._listing import Listing, listed
from ._misreadings import false_controls, require_read_rightly
from ._pairs import pair_tests
from ._parts import Part, parts
from ._power import Noise, Size
from ._response import held_out_scores, responder_probabilities
from ._results import GeneTests
from ._sets import Signatures
from ._shuffles import shuffles
from ._working import Replaced, working
