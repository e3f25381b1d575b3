import errno
import os
import subprocess
import sys
import time

import pandas as pd
import pytest
from anndata import AnnData

from scident._files import write_workbook
from scident.io import write_h5ad
from scident.report._folder import claim
from scident.report._manifest import MANIFEST

NAMES = ["a.csv", "b.csv", "model/c.pt"]


def writer(text):
    def write(path):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)

    return write


def run(folder, text, names=NAMES, **options):
    with claim(folder, NAMES, **{"overwrite": True} | options) as claimed:
        claimed.write({name: writer(text) for name in names})


def texts(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_earlier_results_are_replaced_or_removed_only_when_asked(tmp_path):
    run(tmp_path, "old")
    with pytest.raises(FileExistsError, match=r"--overwrite.*: a.csv, b.csv, model/c.pt\."):
        run(tmp_path, "new", overwrite=False)
    (tmp_path / "notes.txt").write_text("mine")
    run(tmp_path, "new", ["a.csv"])
    assert texts(tmp_path) == {"a.csv": "new", "notes.txt": "mine"}


def test_a_refusal_lists_inputs_behind_links_and_files_that_are_not_ours(tmp_path):
    out = tmp_path / "out"
    run(out, "old", ["a.csv", "b.csv"])
    (tmp_path / "link").symlink_to(out / "a.csv")
    (out / "b.csv").write_text("odd")
    (out / "model").write_text("mine")
    with pytest.raises(FileExistsError, match=r"Inputs.*: a.csv\..*did not write.*: b.csv, model\."):
        run(out, "new", inputs=[tmp_path / "link"])
    assert texts(out) == {"a.csv": "old", "b.csv": "odd", "model": "mine"}


def test_a_supplied_file_stays_and_is_still_ours(tmp_path):
    run(tmp_path, "old")
    run(tmp_path, "new", inputs=[tmp_path / "a.csv"], supplied={"a.csv": tmp_path / "a.csv"})
    assert list(map(texts(tmp_path).get, NAMES)) == ["old", "new", "new"]
    run(tmp_path, "newer")
    assert set(texts(tmp_path).values()) == {"newer"}


def test_a_damaged_manifest_vouches_for_nothing(tmp_path):
    run(tmp_path, "old")
    (tmp_path / MANIFEST).write_text("[]")
    with pytest.raises(ValueError, match=f"{MANIFEST} is damaged"):
        run(tmp_path, "new")


def test_one_failure_keeps_the_other_files_and_the_next_run_can_finish(tmp_path):
    def fail(path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "full")

    run(tmp_path, "old")
    message = r"a\.csv could not be written: No space left.*still the earlier run's: a\.csv\."
    with claim(tmp_path, NAMES, overwrite=True) as claimed, pytest.raises(OSError, match=message):
        claimed.write({name: writer("new") for name in NAMES} | {"a.csv": fail})
    assert list(map(texts(tmp_path).get, NAMES)) == ["old", "new", "new"]
    run(tmp_path, "newer")
    assert set(texts(tmp_path).values()) == {"newer"}


def test_an_entry_that_cannot_be_stored_is_named(tmp_path):
    adata = AnnData(uns={"my_notes": [{"day": 1}]})
    with claim(tmp_path, NAMES, overwrite=False) as claimed, pytest.raises(OSError, match="my_notes"):
        claimed.write({"a.csv": lambda path: write_h5ad(adata, path)})


def test_a_file_that_appears_during_the_run_is_not_replaced(tmp_path):
    with claim(tmp_path, NAMES, overwrite=True) as claimed:
        (tmp_path / "b.csv").write_text("mine")
        with pytest.raises(OSError, match=r"b\.csv could not be written: another program"):
            claimed.write({name: writer("new") for name in NAMES})
    assert list(map(texts(tmp_path).get, NAMES)) == ["new", "mine", "new"]


HOLD = """
import sys
from scident.report._folder import claim
with claim(sys.argv[1], [], overwrite=False):
    print("held", flush=True)
    input()
"""


@pytest.mark.slow
def test_a_second_run_is_refused_until_the_first_is_killed(tmp_path):
    line = [sys.executable, "-c", HOLD, str(tmp_path)]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        assert first.stdout.readline() == "held\n"
        with pytest.raises(FileExistsError, match="Another run"):
            run(tmp_path, "second")
        first.kill()
    run(tmp_path, "third")
    assert texts(tmp_path) == dict.fromkeys(NAMES, "third")


RELEASED = ["report.html", "hits.csv", "tables.xlsx", "annotated.h5ad", "summary.txt"]


@pytest.fixture
def released(tmp_path):
    """A folder with no manifest, whose files are dated in the order in which the first release wrote them."""
    (tmp_path / "report.html").write_text("<title>scident: screen.h5ad</title>")
    (tmp_path / "hits.csv").write_text("perturbation\n")
    write_workbook({"hits": pd.DataFrame({"perturbation": ["A"]})}, tmp_path / "tables.xlsx")
    (tmp_path / "annotated.h5ad").write_text("cells")
    (tmp_path / "summary.txt").write_text("Scores:\naccuracy    salient is perturbed  0.502\n")
    for seconds, name in enumerate(RELEASED):
        os.utime(tmp_path / name, (0, time.time() - 100 + seconds))
    return tmp_path


def test_the_first_releases_results_can_be_replaced(released):
    with claim(released, RELEASED, overwrite=True) as claimed:
        claimed.write({"hits.csv": writer("new")})
    assert texts(released) == {"hits.csv": "new"}


@pytest.mark.parametrize("name", RELEASED)
def test_but_not_once_they_are_edited(released, name):
    os.utime(released / name)
    with (
        pytest.raises(FileExistsError, match=f"changed since.*{name}"),
        claim(released, RELEASED, overwrite=True),
    ):
        pass


def test_nor_in_a_copy_that_lost_their_dates(released):
    for name in RELEASED:
        os.utime(released / name, (0, time.time() + 1000))
    with pytest.raises(FileExistsError, match="changed since"), claim(released, RELEASED, overwrite=True):
        pass
