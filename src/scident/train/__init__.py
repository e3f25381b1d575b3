"""Batches, the objective, the schedule and the Lightning plan."""

from ._archive import StandIns, UnreadableError, pack, unpack
from ._batches import batches_in_order, make_batch
from ._checkpoint import Checkpoint, describe_run
from ._fit import fit, seeded
from ._group_objective import GroupObjective
from ._hardware import Hardware, usable_gpus_only
from ._objective import VARIANTS, WITHOUT_LABELS, Objective
from ._plan import TrainingPlan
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
    "Schedule",
    "StandIns",
    "TrainingBatches",
    "TrainingPlan",
    "UnreadableError",
    "batches_in_order",
    "describe_run",
    "fit",
    "make_batch",
    "pack",
    "seeded",
    "stratified_split",
    "unpack",
    "usable_gpus_only",
    "validation_batches",
]
