"""The manual names every file, column, status and flag, and none that does not exist."""

import inspect
import re
import tomllib
from functools import reduce
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import DESIGN, assert_same, poisson_screen

import scident
from scident import cli
from scident.report._outputs import OUTPUTS

ROOT = Path(__file__).parents[1]
REFERENCE = (ROOT / "docs/outputs.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/methods/*.md")]
# Columns that are named for the user's own programmes and samples.
PROGRAMME = re.compile(r"(background|salient|sample)_\d+")


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def documented_columns():
    """Read each file's section: the first cells of its table of columns, and "the columns of" other files."""
    columns = {}
    for section in re.split(r"^#+ ", REFERENCE, flags=re.M):
        heading, _, body = section.partition("\n")
        tables = re.findall(r"^\| column .*\n((?:\|.*\n)+)", body, flags=re.M)
        own = quoted(" ".join(row.split("|")[1] for table in tables for row in table.splitlines()))
        inherited = [columns[name] for name in re.findall(r"the columns of `(\w+\.csv)`", body)]
        lacking = quoted(" ".join(re.findall(r"\.csv` except ([^.]+)\.", body)))
        for name in re.findall(r"\w+\.csv", heading):
            columns[name] = own.union(*inherited) - lacking
    return columns


def screen_with_everything():
    moved = {"gene1": [1, 10, 11, 12], "B": [20, 21, 22, 23], "B+gene1": [10, 11, 12], "more T": []}
    labels = np.repeat([*moved, "control"], [*[150] * len(moved), 600])
    rows = np.arange(len(labels))
    is_t = rows % 10 < np.where(labels == "more T", 9, 5)
    effect = np.array([-1.0 * np.isin(np.arange(60), moved.get(label, [])) for label in labels])
    effect += np.outer(is_t, 1.5 * (np.arange(60) >= 45))
    guide = [f"{label}_g{row // 10 % 4}" for row, label in enumerate(labels)]
    labels[-1] = "none"
    effect[:, 30:36] += np.outer(is_t & (labels == "B"), np.ones(6))
    adata = poisson_screen(labels, effect, 60, guide=guide, cell_type=np.where(is_t, "T", "B"))
    adata.var = pd.DataFrame({"feature_name": adata.var_names}, [f"ENSG{j:011}" for j in range(60)])
    adata.obsm["protein_counts"] = np.random.default_rng(1).poisson(20, (len(labels), 2))
    adata.uns["protein_names"] = ["CD3", "CD4"]
    return adata


def dose_study():
    wells = [("control", 0)] * 4 + [("Dex", 10**k) for k in range(4)] * 2
    well = np.repeat(np.arange(len(wells)), 40)
    drug, dose = (np.array(values)[well] for values in zip(*wells, strict=True))
    effect = np.log1p(np.outer(2 * dose / (dose + 30), np.arange(40) < 5))
    adata = poisson_screen(drug, effect, dose=dose, well=well)
    adata.var = pd.DataFrame({"feature_name": adata.var_names}, [f"ENSG{j:011}" for j in range(40)])
    return adata


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The results and the folders of three runs that, between them, write every file."""
    adata = screen_with_everything()
    places = {"symbol": adata.var["feature_name"], "chromosome": 1, "tss": 400_000 * np.arange(60)}
    scident.io.add_genome(adata, pd.DataFrame(places))
    adata.obs["scident_excluded"] = pd.Categorical([*[None] * (adata.n_obs - 1), "no guide"])
    design = DESIGN(guide_key="guide", size_factor_key="size", cell_type_key="cell_type")
    screen = scident.analyse(
        adata,
        design,
        groupby="cell_type",
        reference_group="B",
        contrasts="gene1 vs B",
        gene_sets={"first": ["gene10", "gene11", "gene12"], "second": ["gene20", "gene21", "gene22"]},
        compare=scident.tl.programmes(adata, design).frame,
        max_steps=1,
        progress=False,
    )
    design = DESIGN(dose_key="dose", replicate_key="well", size_factor_key="size", cell_type_key="line")
    study = dose_study()
    study.obs["line"] = np.resize(["a", "b"], study.n_obs)
    doses = scident.analyse(study, design, groupby="line", train=False, progress=False)
    adata = screen_with_everything()
    adata.obs = adata.obs[["perturbation"]].assign(
        donor=np.arange(adata.n_obs) % 3, day=np.arange(adata.n_obs) % 2
    )
    design = DESIGN(replicate_key="donor", time_key="day")
    timed = scident.analyse(adata, design, pseudobulk=True, train=False, progress=False)
    timed.pseudobulk.obs = timed.pseudobulk.obs.drop(columns=["donor", "day"])
    found = [(results, tmp_path_factory.mktemp("results")) for results in (doses, timed, screen)]
    for results, folder in found:
        results.write(folder)
    return found


@pytest.mark.slow
def test_every_kind_of_result_opens_again(runs):
    for results, folder in runs:
        opened = scident.report.Results.read(folder)
        assert_same(opened, results)
        assert opened.methods() == results.methods()
        assert opened.record == results.record
        if results.pseudobulk is not None:
            pd.testing.assert_frame_equal(opened.pseudobulk.to_df(), results.pseudobulk.to_df())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "used_by"),
    [
        ("Hill curves", "doses"),
        ("The unit of replication was `well`", "doses"),
        ("paired within replicates", "timed"),
        ("linear trend over time", "timed"),
        ("Langsrud Ø (2005)", "doses timed"),
        ("Size factors were taken from `size`", "doses screen"),
        ("variance between control guides", "screen"),
        ("against the response in `B`", "screen"),
        ("hypergeometric", "screen"),
        ("500,000 bases", "screen"),
        ("autoencoder", "screen"),
        ("t-SNE", "screen"),
        ("mixture model of carried guides", ""),
    ],
)
def test_the_methods_name_only_what_a_run_did(runs, words, used_by):
    texts = [(folder / "methods.md").read_text(encoding="utf-8") for _, folder in runs]
    found = [name for name, text in zip(("doses", "timed", "screen"), texts, strict=True) if words in text]
    assert found == used_by.split()


def test_the_release_has_one_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    assert re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)[0] == version


@pytest.mark.slow
def test_the_reference_has_exactly_the_columns_that_runs_write(runs):
    written = {path.name: pd.read_csv(path) for _, folder in runs for path in folder.glob("*.csv")}
    found = {name: {PROGRAMME.sub(r"\1_1", column) for column in table} for name, table in written.items()}
    documented = documented_columns()
    assert documented.keys() == found.keys()
    assert {name: wrong for name in found if (wrong := found[name] ^ documented[name])} == {}


def test_the_reference_names_every_file_and_every_status():
    key = tomllib.loads((files("scident.report") / "page/tables.toml").read_text(encoding="utf-8"))
    only_in_the_report = {"not tested"}
    assert {*OUTPUTS, *key["terms"]} - only_in_the_report - quoted(REFERENCE) == set()


def test_the_command_line_page_has_exactly_the_flags_of_a_run():
    page = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    listed = {flag for row in re.findall(r"^\|(.*?)\|", page, flags=re.M) for flag in flags_in(row)}
    assert listed == set(inspect.signature(cli.run).parameters) - {"data"}


def flags_in(text):
    return {flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--([a-z][a-z-]*)", text)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_call_and_every_flag_of_a_command_exists(page):
    text = page.read_text(encoding="utf-8")
    packages = "tl|pl|pp|io|linear|flows|metrics|datasets"
    for name in re.findall(rf"(?:`|\bscident\.)((?:{packages}|(?<=\.)model)\.[A-Za-z]\w*)", text):
        reduce(getattr, name.split("."), scident)
    commands = re.findall(r"scident run (?:\\\n|[^`\n])*", text)
    assert flags_in(" ".join(commands)) <= {*inspect.signature(cli.run).parameters, "help"}
