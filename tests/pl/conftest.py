"""Tables whose every value is known, in the forms that the analyses return."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

GROUPS = ["B", "Mono", "T"]


@pytest.fixture(autouse=True)
def _headless():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def _tests(**levels):
    """A row for each combination of the levels, with random estimates and tests."""
    table = pd.MultiIndex.from_product(levels.values(), names=list(levels)).to_frame(index=False)
    rng = np.random.default_rng(len(table))
    pvalue = rng.uniform(size=len(table)) ** 6
    return table.astype("category").assign(
        log2_fold_change=rng.normal(size=len(table)),
        standard_error=rng.uniform(0.1, 0.3, len(table)),
        pvalue=pvalue,
        qvalue=np.sqrt(pvalue),
        status="ok",
    )


def _effects(**levels):
    table = _tests(**levels)
    effect = table.pop("log2_fold_change").abs() + 0.5
    return table.assign(
        effect=effect,
        effect_low=effect - 0.4,
        effect_high=effect + table.pop("standard_error"),
        status=np.where(table["qvalue"] <= 0.05, "hit", "no effect found"),
    )


def _differs(table, keys):
    pvalue = table.groupby(keys, observed=True)["pvalue"].transform("first")
    return table.assign(pvalue_differs=pvalue, qvalue_differs=np.sqrt(pvalue))


@pytest.fixture
def tables():
    """Make the tables of a screen with these targets. The first is a change of mix, the last not tested."""

    def make(targets=tuple(f"T{k}" for k in range(8)), genes=tuple(f"g{j}" for j in range(30))):
        hits = _effects(perturbation=targets).set_index("perturbation")
        hits.loc[targets[0], ["status", "effect", "effect_low"]] = "change of mix", 0.1, 0
        hits.loc[targets[1], "status"] = "hit"
        hits.loc[targets[-1]] = np.nan
        hits.loc[targets[-1], "status"] = "few cells"
        hits["change"] = hits["status"].map({"hit": "within kinds", "change of mix": "mix"})
        hits["mix_share"] = (0.1 / hits["effect"]).where(hits["change"].notna())
        hits["mix_qvalue"] = 1 - hits["mix_share"]
        abundance = _tests(perturbation=targets, group=GROUPS).assign(share_control=1 / 3)
        direction = np.where(abundance["log2_fold_change"] > 0, "up", "down")
        abundance["status"] = np.where(abundance["qvalue"] <= 0.05, direction, "no change found")
        activities = _tests(perturbation=targets, group=GROUPS, programme=["salient_1", "salient_2"])
        activities = activities.rename(columns={"log2_fold_change": "activity"})
        by_group = _differs(_effects(perturbation=targets, group=GROUPS), "perturbation")
        by_group["strength"] = by_group["effect"] / 3
        return SimpleNamespace(
            hits=hits,
            genes=_tests(perturbation=targets, gene=genes),
            abundance=abundance,
            hits_by_group=by_group.set_index(["perturbation", "group"]),
            genes_by_group=_differs(
                _tests(perturbation=targets, group=GROUPS, gene=genes), ["perturbation", "gene"]
            ),
            activities_by_group=_differs(activities, ["perturbation", "programme"]),
        )

    return make


@pytest.fixture
def read():
    """Read back from a panel what it shows."""

    def rows(ax):
        return [label.get_text() for label in ax.get_yticklabels()]

    def points(ax):
        """Each point with a line through it, from the top."""
        ends = {
            segment[0, 1]: segment[:, 0]
            for collection in ax.collections
            for segment in collection.get_segments()
        }
        found = [
            (rows(ax)[round(y)], y, x, *ends[y], line.get_label(), line.get_markerfacecolor() != "white")
            for line in ax.lines
            if line.get_linestyle() == "None"
            for x, y in line.get_xydata()
        ]
        columns = ["row", "y", "value", "low", "high", "label", "filled"]
        return pd.DataFrame(found, columns=columns).sort_values("y").set_index("row")

    def colours(ax):
        columns = [label.get_text() for label in ax.get_xticklabels()]
        return pd.DataFrame(ax.collections[0].get_array().filled(np.nan), rows(ax), columns)

    def dots(ax):
        table = colours(ax)
        return {(table.index[int(y)], table.columns[int(x)]) for x, y in ax.lines[0].get_xydata()}

    def bars(ax):
        return {rows(ax)[round(bar.get_center()[1])]: bar.get_width() for bar in ax.patches}

    def notes(ax):
        return [text.get_text() for text in ax.texts]

    def key(ax):
        return [text.get_text() for text in ax.get_legend().get_texts()]

    return SimpleNamespace(
        rows=rows, points=points, colours=colours, dots=dots, bars=bars, notes=notes, key=key
    )
