"""The largest screen that scident takes on, and whether this machine has room for it."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from scipy import sparse

from scident import _scratch
from scident._passes import is_in_run
from scident._rows import Matrix, n_entries, read_rows, sliceable
from scident._workers import n_threads

from . import _cells
from ._store import MAX_SCATTERED

_MAX_CELLS = 100_000_000
_MAX_GENES = 100_000
_MAX_TARGETS = 25_000
# The frame and the search for shared axes hold dense tables of targets by genes.
_MAX_TABLE = 250_000_000

# What the tests allocate, in bytes: for a cell, for a stored count of the cells that are sampled, for a
# target or a stratum in one gene, and on each core for a count of the run of cells that it reads.
_PER_CELL = 900
SAMPLED_CELLS = 30_000
_PER_SAMPLED_COUNT = 12
_PER_TARGET = 12
_PER_STRATUM = 250
_PER_COUNT_READ = 12
# The gene test's tables, for a target in one gene. Large ones are on disk, as is the copy of the counts.
_BYTES_PER_TEST = 44
_PER_COUNT = 4
_PROBED_CELLS = 500
_PROBES = 10
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def room_for_genes(n_targets: int) -> int:
    """Return how many genes a dense table of so many targets may have."""
    return min(_MAX_GENES, _MAX_TABLE // max(n_targets, 1))


def require_within_limits(n_cells: int, n_genes: int, n_targets: int) -> None:
    """Refuse a screen that is too large for any machine."""
    fewer_genes = "Model fewer genes, with scident.pp.select_genes or --n-top-genes."
    for size, limit, what, fix in [
        (n_cells, _MAX_CELLS, "cells", "Fit a part, and map the rest onto it with load_query_data."),
        (n_genes, _MAX_GENES, "genes to model", fewer_genes),
        (n_targets, _MAX_TARGETS, "perturbations", "Name the column of targets, not of guides or cells."),
        (n_targets * n_genes, _MAX_TABLE, "pairs of a perturbation and a gene", fewer_genes),
    ]:
        if size > limit:
            raise ValueError(f"The screen has {size:,} {what}, and the limit is {limit:,}. {fix}")


class Need(NamedTuple):
    """Bytes of ``memory`` and of ``scratch`` disk, and how many of the latter are ``mapped`` as arrays."""

    memory: float
    scratch: float = 0
    mapped: float = 0

    @classmethod
    def of_tests(cls, matrix: Matrix, n_cells: int, n_targets: int, n_strata: int) -> Need:
        """Estimate what testing a screen takes. A sample of its cells says how many genes are expressed."""
        matrix = sliceable(matrix)
        # Runs of cells are quicker to read, and a file may be sorted by depth.
        length = _PROBED_CELLS // _PROBES
        parts = np.array_split(np.arange(matrix.shape[0]), min(_PROBES, matrix.shape[0]))
        middles = (part[max(len(part) - length, 0) // 2 :][:length] for part in parts)
        probe = sparse.vstack([read_rows(matrix, rows) for rows in middles], "csr")
        n_genes = int(np.count_nonzero(probe.getnnz(axis=0)))
        per_cell = probe.nnz / probe.shape[0]
        n_counts = per_cell * (matrix.shape[0] if is_in_run() else n_cells)
        tests = _BYTES_PER_TEST * n_targets * n_genes
        mapped = tests * (tests > _scratch.TABLE_BYTES)
        stored = _PER_COUNT * n_counts * (n_counts > _cells.BUFFER_ENTRIES)
        reading = _PER_COUNT_READ * min(n_entries(matrix), n_threads() * _cells.BUFFER_ENTRIES / 2)
        testing = _PER_SAMPLED_COUNT * per_cell * min(n_cells, SAMPLED_CELLS) + tests - mapped
        testing += (_PER_TARGET * n_targets + _PER_STRATUM * n_strata) * n_genes
        held = _PER_CELL * n_cells + _PER_COUNT * n_counts - stored
        sorting = stored * (n_counts > MAX_SCATTERED * _cells.BUFFER_ENTRIES / 2)
        return cls(held + max(reading, testing), stored + max(mapped, sorting), mapped)

    def require(self, task: str, fix: str) -> None:
        """Refuse at once what would run out of memory or of disk after a long wait."""
        for cap, (needed, probe) in {
            "this machine has free": (self.memory, _free_memory),
            "the memory limit of this job or container leaves": (self.memory, _left_in_cgroups),
            "the limit on address space (ulimit -v) leaves": (self.memory + self.mapped, _left_to_address),
        }.items():
            if needed > (left := _known(probe)):
                raise ValueError(
                    f"{task} needs about {needed / 1e9:.2f} GB more memory, and {cap} "
                    f"{max(left, 0) / 1e9:.2f} GB. Give the run more, or {fix}."
                )
        folder = tempfile.gettempdir()
        if self.scratch > (left := _known(lambda: shutil.disk_usage(folder).free)):
            raise ValueError(
                f"{task} needs about {self.scratch / 1e9:.2f} GB of scratch files, and {folder} has "
                f"{left / 1e9:.2f} GB free. Set the environment variable TMPDIR to a folder with more room."
            )


def _known(probe: Callable[[], float]) -> float:
    """Where the system does not say what is left, as in some sandboxes, nothing is refused."""
    try:
        return probe()
    except (OSError, ValueError, LookupError, psutil.Error):
        return np.inf


def _free_memory() -> float:
    # macOS compresses and swaps out other programs as far as need be.
    memory = psutil.virtual_memory()
    return memory.total if sys.platform == "darwin" else memory.available


def _left_to_address() -> float:
    process = psutil.Process()
    if not hasattr(psutil, "RLIMIT_AS") or (cap := process.rlimit(psutil.RLIMIT_AS)[0]) < 0:
        return np.inf
    return cap - process.memory_info().vms


def _left_in_cgroups() -> float:
    """Return what the tightest control group leaves. SLURM and Docker set their limits in those."""
    caps = [np.inf]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                limit = "memory.limit_in_bytes" if controllers else "memory.max"
                with suppress(OSError, ValueError):  # the group is hidden, or its limit is "max"
                    caps.append(int((_CGROUPS / controllers / group / limit).read_text()))
    return min(caps) - psutil.Process().memory_info().rss
