"""What holds for every figure: where it is drawn, what it leaves alone, and that its text can be read."""

import inspect
from itertools import combinations

import pytest
from matplotlib import pyplot as plt

from scident import pl

FORMULA = r"$\oops$"
FIGURES = {
    "hits": lambda made, **ax: pl.hits(made.hits, **ax),
    "mix": lambda made, **ax: pl.mix(made.hits, **ax),
    "calibration": lambda made, **ax: pl.calibration(made.hits, made.hits.index[:2], **ax),
    "genes": lambda made, **ax: pl.genes(made.genes, **ax),
    "volcano": lambda made, **ax: pl.volcano(made.genes, FORMULA, genes=made.genes["gene"].unique(), **ax),
    "hits by group": lambda made, **ax: pl.hits(made.hits_by_group, "_hidden", **ax),
    "groups": lambda made, **ax: pl.groups(made.hits_by_group, **ax),
    "abundance": lambda made, **ax: pl.abundance(made.abundance, **ax),
}


def awkward(n):
    return [FORMULA, "_hidden", *(f"CHR12:{k}_A_LONG_NAME_OF_AN_ENHANCER_{k}" for k in range(n - 2))]


def test_every_figure_takes_ax():
    for name in pl.__all__:
        signature = inspect.signature(getattr(pl, name))
        assert (signature.parameters["ax"].default, signature.return_annotation) == (None, "Axes")


@pytest.mark.parametrize("n_targets", [3, 300])
@pytest.mark.parametrize("name", FIGURES)
def test_text_stays_text_inside_the_figure_and_clear_of_other_text(tables, name, n_targets):
    ax = FIGURES[name](tables(awkward(n_targets), awkward(30)))
    ax.figure.draw_without_rendering()
    texts = [ax.title, ax.xaxis.label, ax.yaxis.label, *ax.texts, *ax.get_legend().get_texts()]
    for axis in ax.xaxis, ax.yaxis:
        low, high = sorted(axis.get_view_interval())
        texts += [tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    # An annotation's own extent would take in its line.
    boxes = {text: plt.Text.get_window_extent(text) for text in texts}
    frame = ax.figure.bbox
    assert [text for text, box in boxes.items() if frame.count_contains(box.corners()) < 4] == []
    # The upright boxes around slanted names overlap, though the names do not.
    upright = [text for text in texts if text.get_rotation() % 90 == 0]
    assert [(a, b) for a, b in combinations(upright, 2) if boxes[a].overlaps(boxes[b])] == []


@pytest.mark.parametrize("name", FIGURES)
def test_a_given_ax_is_drawn_on_and_nothing_else_changes(tables, name):
    figure, (ax, other) = plt.subplots(1, 2, figsize=(9, 4))
    settings = dict(plt.rcParams)
    place = other.get_position().bounds
    assert FIGURES[name](tables(awkward(8)), ax=ax) is ax
    assert ax.has_data()
    assert (plt.get_fignums(), plt.gca()) == ([figure.number], other)
    assert (other.has_data(), other.get_position().bounds) == (False, place)
    assert (figure.get_size_inches().tolist(), figure.texts, figure.legends) == ([9, 4], [], [])
    assert dict(plt.rcParams) == settings


def test_a_screen_with_nothing_tested_gives_empty_panels(tables):
    made = tables()
    for draw, table in (
        (pl.hits, made.hits),
        (pl.mix, made.hits),
        (pl.calibration, made.hits),
        (pl.genes, made.genes),
        (pl.groups, made.hits_by_group),
        (pl.abundance, made.abundance),
    ):
        assert not draw(table.iloc[:0]).collections


def test_mistakes_are_named_and_leave_no_figure(tables):
    made = tables()
    with pytest.raises(ValueError, match=r"genes='G3' is not.*closest are: 'g3'"):
        pl.volcano(made.genes, "T1", genes="G3")
    with pytest.raises(ValueError, match=r"no column 'effect'.*scident.tl.hits"):
        pl.hits(made.genes)
    with pytest.raises(ValueError, match=r"no column 'group'.*with groupby"):
        pl.groups(made.hits)
    with pytest.raises(ValueError, match="the table has no genes"):
        pl.groups(made.hits_by_group, genes="g1")
    with pytest.raises(TypeError, match=r"Pass all that scident.tl.guides"):
        pl.guides(made.hits)
    with pytest.raises(TypeError, match="Pass one matplotlib Axes"):
        pl.hits(made.hits, ax=[])
    assert not plt.get_fignums()
