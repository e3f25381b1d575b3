"""Batches, the objective, the schedule and the Lightning plan."""

from ._cells import CellTable
from ._fit import fit, seeded
from ._group_objective import GroupObjective
from ._objective import VARIANTS, WITHOUT_LABELS, Objective
from ._plan import TrainingPlan
from ._sampling import MIN_GROUP, TrainingBatches, stratified_split, validation_batches
from ._schedule import ROUND, Schedule

__all__ = [
    "MIN_GROUP",
    "ROUND",
    "VARIANTS",
    "WITHOUT_LABELS",
    "CellTable",
    "GroupObjective",
    "Objective",
    "Schedule",
    "TrainingBatches",
    "TrainingPlan",
    "fit",
    "seeded",
    "stratified_split",
    "validation_batches",
]
