"""Training cells that are kept on a GPU, so that a step sends it only their positions."""

from __future__ import annotations

import numpy as np
import torch

from scident._screen import CellTable
from scident.module import Batch
from scident.nn import DenseRows, send

from ._batches import batch_columns, make_batch

_SHARE_OF_FREE_MEMORY = 0.5


class Resident:
    """These rows of a table, dense on a device."""

    def __init__(self, cells: CellTable, rows: np.ndarray, aligned: np.ndarray, device: torch.device):
        self._rows = rows = np.sort(rows)
        self._counts = torch.empty(len(rows), cells.n_genes, device=device)
        for part in cells.blocks(np.arange(len(rows))):
            self._counts[part[0] : part[-1] + 1] = make_batch(cells, rows[part]).counts.to(device).values
        columns = *batch_columns(cells, rows), torch.from_numpy(aligned[rows])
        self._columns = [column.to(device) for column in columns]
        self._fill = None
        if cells.moments is not None:
            self._fill = torch.from_numpy(cells.moments[0] / cells.moments[1]).to(device)

    @classmethod
    def if_it_fits(
        cls, cells: CellTable, rows: np.ndarray, aligned: np.ndarray, device: torch.device
    ) -> Resident | None:
        """Return ``None`` on a CPU, and where the counts would crowd the GPU."""
        if device.type != "cuda":
            return None
        fits = 4 * len(rows) * cells.n_genes < _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]
        return cls(cells, rows, aligned, device) if fits else None

    def batch(self, rows: np.ndarray) -> Batch:
        """Return what :func:`make_batch` would."""
        positions = send(torch.from_numpy(np.searchsorted(self._rows, rows)), self._counts.device)
        counts, log_size, *rest = (x.index_select(0, positions) for x in [self._counts, *self._columns])
        if self._fill is None:
            expression = torch.log1p(counts / log_size.exp()[:, None])
        else:
            expression = torch.where(counts.isnan(), self._fill, counts)
        return Batch(DenseRows(counts), DenseRows(expression), log_size, *rest)
