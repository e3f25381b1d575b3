"""Whether a combination does more, or less, than its parts."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._arguments import require_fraction, require_positive
from scident._effects import DistanceTest
from scident._keys import NO_EFFECT, OK
from scident._screen import membership
from scident._selection import Cells

from ._hits import with_status
from ._inputs import DesignOrModel, screen_of


def interactions(
    adata: AnnData, model: DesignOrModel, *, fdr: float = 0.05, indices: Cells = None
) -> pd.DataFrame:
    """Test each label such as ``A+B`` for a departure from the sum of the shifts of ``A`` and ``B``.

    A single may also be spelled ``A+ctrl`` or ``ctrl+A``, and its spellings are pooled. The sum is that of
    mean ``log1p`` expression, so two effects on one gene that multiply its counts can depart from it a
    little. The arguments and the test are those of :func:`hits`.

    Returns
    -------
    One row per combination, indexed by label.

    ``departure``, ``departure_low``, ``departure_high``
        The distance from the sum, in the units of a hit's effect, and its 95% interval.
    ``magnitude``
        The combination's shift along the sum, over the sum: above 1 is synergy, and below 1 buffering. NaN if
        the sum cannot be told from zero.
    ``pvalue``, ``qvalue``, ``n_cells``, ``status``
        The status is ``interaction``, ``no departure found``, ``single missing``, ``few cells`` or
        ``not estimable``.
    """
    require_positive(fdr=fdr)
    require_fraction(fdr=fdr)
    screen = screen_of(adata, model, indices)
    design = screen.design
    parts, spellings = [design.parts(label) for label in screen.targets], defaultdict(list)
    for target, names in enumerate(parts):
        if len(names) == 1:
            spellings[min(names)].append(target)
    pairs = np.flatnonzero([len(names) > 1 for names in parts])
    columns = ["departure", "departure_low", "departure_high", "magnitude", "pvalue", "qvalue", "n_cells"]
    if not len(pairs):
        return pd.DataFrame(index=screen.targets[:0], columns=columns, dtype=float).assign(status="")

    group = np.r_[np.arange(len(parts)), -1]
    for targets in spellings.values():
        group[targets] = targets[0]
    matching = screen.compare(membership(group[screen.target], len(parts)))
    own, singles = sparse.eye(len(parts), format="csr")[pairs], sparse.lil_matrix((len(pairs), len(parts)))
    complete = np.array([parts[pair] <= spellings.keys() for pair in pairs])
    for row, pair in enumerate(pairs):
        singles[row, [spellings[name][0] for name in parts[pair]] if complete[row] else pair] = 1
    singles = singles.tocsr()
    departures = matching.combine(own - sparse.diags(complete * 1.0) @ singles)

    test = DistanceTest(screen, shared_axes=False)
    status = np.where(complete, screen.status(departures), "single missing")
    table = test.groups(departures).rename(columns=lambda name: name.replace("effect", "departure"))
    pair, total = (test.groups(matching.combine(rows)) for rows in (own, singles))
    # Inner products follow from squared lengths, whose noise the test has taken out.
    along = (pair["effect"] ** 2 + total["effect"] ** 2 - table["departure"] ** 2) / 2
    table["magnitude"] = (along / total["effect"] ** 2).where(total["effect_low"] > 0)
    table = with_status(table.where(pd.Series(status == OK), axis=0), status, fdr, "interaction")
    table = table.set_axis(screen.targets[pairs]).assign(n_cells=screen.target_table()["n_cells"])
    table["status"] = table["status"].replace(NO_EFFECT, "no departure found")
    return table[[*columns, "status"]].sort_values(["pvalue", "departure"], ascending=[True, False])
