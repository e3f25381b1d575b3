"""Batches, the objective, the schedule and the Lightning plan."""

from ._batches import batches_in_order, make_batch
from ._checkpoint import Checkpoint, describe_run
from ._fit import Hardware, fit, seeded
from ._group_objective import GroupObjective
from ._objective import VARIANTS, WITHOUT_LABELS, Objective
from ._plan import TrainingPlan
from ._ranks import Ranks
from ._sampling import TrainingBatches
from ._schedule import ROUND, Schedule
from ._split import MIN_GROUP, stratified_split, validation_batches

__all__ = [
    "MIN_GROUP",
    "ROUND",
    "VARIANTS",
    "WITHOUT_LABELS",
    "Checkpoint",
    "GroupObjective",
    "Hardware",
    "Objective",
    "Ranks",
    "Schedule",
    "TrainingBatches",
    "TrainingPlan",
    "batches_in_order",
    "describe_run",
    "fit",
    "make_batch",
    "seeded",
    "stratified_split",
    "validation_batches",
]
