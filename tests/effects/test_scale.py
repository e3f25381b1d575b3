"""A screen gives the same results however it is stored, cut into blocks or shared among workers."""

import gc
import os
import subprocess
import sys
import tempfile

import anndata
import numpy as np
import pandas as pd
import pyarrow.dataset
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special, stats
from support import DESIGN, poisson_screen

from scident import _scratch, _workers, analyse, io, tl
from scident._effects import LabelSums, leading
from scident._screen import _limits, _store
from scident._screen._store import Store
from scident._stats._fdr import adjustment
from scident._stats._moderation import averaged_pvalues
from scident.report import Results
from scident.report._listings import listings
from scident.report._outputs import writers
from scident.report._packing import pack

FULL = DESIGN(batch_key="lane", guide_key="guide", continuous_covariate_keys=["stress"])


@pytest.fixture(scope="module")
def cells():
    """Six targets, two of them with an effect, in 150 genes from rare to abundant."""
    rng = np.random.default_rng(0)
    labels = rng.choice([*"ABCDEF", "control"], 1200, p=[0.4, *[0.06] * 5, 0.3])
    stress = rng.normal(size=1200)
    log_fold = np.linspace(-5, 1, 150) + rng.normal(0, 0.4, (1200, 150)) + 0.2 * stress[:, None]
    log_fold += np.outer(np.isin(labels, ["A", "B"]), np.arange(150) % 10 == 0)
    guide = np.char.add(labels, (np.arange(1200) % np.where(labels == "control", 5, 2)).astype(str))
    adata = poisson_screen(labels, log_fold, 150, guide=guide, lane=np.arange(1200) % 3, stress=stress)
    adata.X = sparse.csr_matrix(adata.X)
    return adata


def analyses(adata):
    screen = tl.prepare(adata, FULL)
    hits = tl.hits(adata, screen)
    genes = tl.genes(adata, screen, key_added=None).set_index(["perturbation", "gene"]).sort_index()
    responders = tl.responders(adata, screen, hits=hits, key_added=None).cells.sort_index()
    return hits, genes, responders, tl.guides(adata, screen).guides


@pytest.fixture(scope="module")
def expected(cells):
    found = analyses(cells)
    assert set(found[0].index[found[0]["status"] == "hit"]) == {"A", "B"}
    return found


def assert_same(found, expected, **tolerance):
    for pair in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(*pair, check_exact=not tolerance, **tolerance)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Small blocks, and everything on disk, in a folder of its own."""
    monkeypatch.setattr("scident._screen._cells.BUFFER_ENTRIES", 40_000)
    monkeypatch.setattr("scident._rows._BLOCK_ENTRIES", 20_000)
    monkeypatch.setattr("scident._scratch.TABLE_BYTES", 1000)
    monkeypatch.setattr("scident._effects._cells._BLOCK_ENTRIES", 9000)
    monkeypatch.setattr("scident._effects._procedure._TASK_ENTRIES", 9000)
    for module in "_effects._results", "tl._gene_table":
        monkeypatch.setattr(f"scident.{module}._BLOCK_PAIRS", 300)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def test_blocks_threads_and_the_files_layout_change_nothing(cells, expected, scratch, monkeypatch):
    in_blocks = analyses(cells)
    assert_same(in_blocks, expected, rtol=5e-3, atol=1e-4)
    reordered = cells[np.argsort(cells.obs["guide"].to_numpy())].copy()
    reordered.X = reordered.X.tocsc()
    reordered.write_h5ad(scratch.parent / "columns.h5ad")
    monkeypatch.setattr(_workers, "n_threads", lambda: 3)
    assert_same(analyses(io.read_backed(scratch.parent / "columns.h5ad")), in_blocks, rtol=1e-9)
    gc.collect()
    assert not list(scratch.iterdir())


def test_the_file_is_read_once(cells, scratch):
    class Counted:
        shape = cells.shape
        n_rows = 0

        def __getitem__(self, rows):
            self.n_rows += rows.stop - rows.start
            return cells.X[rows]

    adata = cells.copy()
    matrix = Counted()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("scident._screen._screen.count_matrix", lambda *_: matrix)
        analyses(adata)
    assert matrix.n_rows == cells.n_obs + _limits._PROBED_CELLS


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_cluster_that_loses_a_worker_gives_the_results_of_one_process(cells, scratch, monkeypatch):
    distributed = pytest.importorskip("distributed")
    alone = analyses(cells)
    cells.write_h5ad(scratch.parent / "screen.h5ad")
    lazy = anndata.experimental.read_lazy(scratch.parent / "screen.h5ad")
    assert_same(analyses(lazy)[:1], alone[:1], rtol=1e-9)
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        victim = next(iter(client.run(os.getpid).values()))
        compute = client.compute
        futures = []

        def killing(task):
            futures.append(compute(task))
            if len(futures) == 20:  # tasks are under way, and the counts are long since read
                _limits.psutil.Process(victim).kill()
            return futures[-1]

        monkeypatch.setattr(client, "compute", killing)
        assert_same(analyses(lazy), alone, rtol=1e-9)
        assert len(futures) > 40
        assert victim not in client.run(os.getpid).values()


@pytest.mark.slow
@pytest.mark.parametrize("seen", ["the file", "another file", "no file"])
def test_workers_read_a_file_themselves_only_if_they_see_that_very_one(cells, scratch, monkeypatch, seen):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("scident._screen._cells.BUFFER_ENTRIES", 40_000)
    cells.write_h5ad(path := scratch.parent / "screen.h5ad")
    backed = anndata.read_h5ad(path, backed="r")
    if seen != "the file":
        path.unlink()
    if seen == "another file":
        cells[::-1].copy().write_h5ad(path)
    label = np.zeros(cells.n_obs, int)
    tasks = []
    monkeypatch.setattr(
        _store, "each", lambda *a, **k: tasks.append((len(a[1]), k)) or _workers.each(*a, **k)
    )
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp", "processes": False}
    with distributed.LocalCluster(n_workers=1, **options) as cluster, distributed.Client(cluster):
        store = Store(backed.X, None, label, FULL, np.arange(cells.n_vars))
    assert (store.read_rows(np.arange(cells.n_obs), None) != cells.X).nnz == 0
    (n_sent, _), (n_here, _) = tasks
    assert n_sent > 1
    assert n_here == (0 if seen == "the file" else n_sent)


def test_a_worker_that_cannot_see_the_scratch_folder_says_what_to_set(tmp_path):
    with pytest.raises(FileNotFoundError, match="TMPDIR"):
        _workers._from_file(tmp_path / "elsewhere" / "function", [0])


def test_the_folder_of_a_killed_run_is_cleared_and_that_of_a_live_one_kept(scratch):
    live = _scratch.Folder()
    (live.path / "counts").touch()
    dead = live.path.with_name(live.path.name[:-8] + "deadbeef")
    dead.mkdir()
    (dead / "counts").touch()
    _scratch.Folder()
    assert list(scratch.iterdir()) == [live.path]


@given(st.integers(0, 1000), st.sampled_from([1, 0.37, 40_000]), st.sampled_from([9, 70_000]))
def test_a_store_gives_back_any_rows_and_columns(seed, unit, n_genes):
    rng = np.random.default_rng(seed)
    entries = rng.integers(30, size=150), rng.choice([0, 1, 2, 5, n_genes - 1], 150)
    matrix = sparse.csr_matrix((rng.integers(3, size=150) * np.float32(unit), entries), (30, n_genes), "f4")
    label = rng.integers(-1, 3, 30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("scident._screen._cells.BUFFER_ENTRIES", [40, 10**6][seed % 2])
        patch.setattr("scident._screen._store.MAX_SCATTERED", [1, 100][seed % 3 > 0])
        store = Store(matrix, None, label, DESIGN(allow_fractional_counts=True), np.arange(n_genes))
    rows = rng.choice(np.flatnonzero(label >= 0), 20)
    for columns in None, rng.permutation([0, 2, 3, n_genes - 1]):
        found = store.read_rows(rows, columns)
        assert (found != (matrix[rows] if columns is None else matrix[rows][:, columns])).nnz == 0
        assert found.data.all()


def test_a_table_in_a_file_is_whole_and_is_read_by_target(cells, scratch, monkeypatch):
    monkeypatch.setattr("scident.tl._gene_table.LEADING_GENES", 5)
    monkeypatch.setattr("scident.tl._gene_table._LEADING_TARGETS", 1)
    adata = cells.copy()
    adata.obs["perturbation"] = np.where(np.arange(1200) < 3, "=rare", adata.obs["perturbation"])
    screen = tl.prepare(adata, FULL)
    whole = tl.genes(adata, screen)
    path = scratch.parent / "genes.parquet"
    short = tl.genes(adata, screen, out=path, key_added=None)
    loose = {"check_dtype": False, "check_categorical": False, "rtol": 1e-6}
    pd.testing.assert_frame_equal(pd.read_parquet(path), whole, **loose)
    one = pd.read_parquet(path, filters=[("perturbation", "==", "B")])
    pd.testing.assert_frame_equal(one, whole.query("perturbation == 'B'").reset_index(drop=True), **loose)
    part = next(pyarrow.dataset.dataset(path).get_fragments())
    assert (
        len(part.split_by_row_group(pyarrow.dataset.field("perturbation") == "B")) == 1 < part.num_row_groups
    )
    rank = whole.groupby("perturbation", observed=True).cumcount()
    strongest = np.square(whole["score"]).groupby(whole["perturbation"], observed=True).sum().idxmax()
    kept = whole[(whole["qvalue"] <= 0.1) | (rank < 5) | (whole["perturbation"] == strongest)]
    pd.testing.assert_frame_equal(short, kept.reset_index(drop=True))
    with pytest.raises(ValueError, match="only the leading genes"):
        tl.enrichment(short, {"set": list(adata.var_names[:20])})
    with pytest.raises(FileExistsError):
        tl.genes(adata, screen, out=path)


@pytest.mark.parametrize(
    "question", [{}, {"reference_group": 0}, {"reference": "A"}, {"gene_list": ["gene140", "gene145"]}]
)
def test_a_table_by_group_in_a_file_is_the_whole_one(cells, tmp_path, monkeypatch, question):
    monkeypatch.setattr("scident.tl._grouped_table._BLOCK_ROWS", 1)
    monkeypatch.setattr("scident.tl._grouped_table.LEADING_GENES", 3)
    adata = cells.copy()
    adata.obs["perturbation"] = np.where(np.arange(1200) < 3, "=rare", adata.obs["perturbation"])
    adata = adata[(adata.obs["perturbation"] != "C") | (adata.obs["lane"] != 1)].copy()
    screen = tl.prepare(adata, FULL)
    whole = tl.genes(adata, screen, groupby="lane", **question)
    short = tl.genes(adata, screen, groupby="lane", out=tmp_path / "genes.parquet", **question)
    loose = {"check_dtype": False, "check_categorical": False, "rtol": 1e-6}
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "genes.parquet"), whole, **loose)
    if "qvalue_differs" in whole:
        once = whole.dropna(subset="pvalue_differs").drop_duplicates(["perturbation", "gene"])
        np.testing.assert_allclose(
            once["qvalue_differs"], stats.false_discovery_control(once["pvalue_differs"])
        )
    is_first = ~whole.duplicated(["perturbation", "group"])
    is_found = (whole["qvalue"] <= 0.1) | (whole.get("qvalue_differs", 1) <= 0.1)
    pairs = pd.MultiIndex.from_frame(whole[["perturbation", "gene"]].astype(str))
    kept = whole[pairs.isin(pairs[is_first | is_found])]
    pd.testing.assert_frame_equal(short, kept.reset_index(drop=True), check_categorical=False)


@pytest.mark.slow
@pytest.mark.parametrize("contrasts", [None, ["A vs B"]])
def test_a_run_writes_reopens_and_reuses_a_long_table_by_group(cells, tmp_path, monkeypatch, contrasts):
    monkeypatch.setattr("scident.tl._grouped_table.LEADING_GENES", 3)
    options = {"train": False, "progress": False, "groupby": "lane", "reference_group": 0}
    options["contrasts"] = contrasts
    unshortened = analyse(cells, DESIGN(), **options)
    monkeypatch.setattr("scident._steps.MAX_GENE_ROWS", 1500)
    first = analyse(cells, DESIGN(), **options)
    first.write(tmp_path / "first")
    again = analyse(cells, DESIGN(), reuse=tmp_path / "first", **options)
    assert again.all_by_group["genes_by_group"].run
    again.write(tmp_path / "again")
    for name in "genes_by_group", "group_interaction_genes":
        whole = getattr(unshortened, name)
        short = getattr(Results.read(tmp_path / "again"), name)
        assert (short["qvalue"] <= 0.1).sum() == (whole["qvalue"] <= 0.1).sum()
        assert listings(first)[name].n_absent == len(whole) - len(short) > 0
        loose = {"check_dtype": False, "check_categorical": False, "rtol": 1e-6}
        pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / f"again/{name}.parquet"), whole, **loose)
        with pytest.raises(ValueError, match="only the leading genes"):
            tl.enrichment(short, {"set": list(cells.var_names[:20])})


@given(st.lists(st.sampled_from([1e-300, 1e-9, 0.01, 0.02, 0.5, 1.0]) | st.floats(1e-5, 1), min_size=1))
def test_the_screens_qvalues_are_benjamini_and_hochbergs(pvalues):
    pvalues = np.array(pvalues)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("scident.tl._gene_table._BLOCK_PAIRS", 3)
        found = adjustment(pvalues.copy())(pvalues)
    np.testing.assert_allclose(found, stats.false_discovery_control(pvalues))


def test_the_fast_normal_tail_is_exact_to_six_digits():
    score = np.linspace(0, 36, 500)
    found = averaged_pvalues(score, 0 * score, np.ones((500, 1)), np.zeros(1))
    np.testing.assert_allclose(found, 2 * special.ndtr(-score), rtol=1e-6)


def test_the_axes_of_many_targets_are_those_of_a_full_decomposition():
    rng = np.random.default_rng(0)
    sums = rng.normal(size=(700, 300)) + rng.normal(size=(700, 3)) * [0.3, 0.15, 0.1] @ rng.normal(
        size=(3, 300)
    )
    values, vectors = np.linalg.eigh(sums @ sums.T - 300 * np.eye(700))
    found, patterns = leading(LabelSums(sums.astype(np.float32), np.full(700, 300.0)), 10)
    np.testing.assert_allclose(found[:3], values[:-4:-1], rtol=1e-4)
    np.testing.assert_allclose(np.abs(patterns[:, :3].T @ vectors[:, :-4:-1]), np.eye(3), atol=0.01)


def test_a_prepared_screen_refuses_what_it_would_ignore(cells):
    screen = tl.prepare(cells, FULL)
    with pytest.raises(ValueError, match="Pass indices to"):
        tl.hits(cells, screen, indices=np.arange(600))
    with pytest.raises(ValueError, match="other cells"):
        tl.hits(cells[::-1], screen)
    with pytest.raises(ValueError, match="Pass indices to"):
        tl.abundance(cells, screen, groupby="lane", indices=np.arange(600))
    with pytest.raises(ValueError, match="var_names has changed"):
        tl.genes(cells[:, ::-1].copy(), screen)
    for key in "perturbation", "guide", "lane", "stress":
        changed = cells.copy()
        changed.obs[key] = np.roll(changed.obs[key].to_numpy(), 1)
        with pytest.raises(ValueError, match=f"'{key}'. has changed"):
            tl.hits(changed, screen)


def test_a_prepared_screen_keeps_its_cells(cells):
    adata = cells.copy()
    adata.obs["perturbation"] = np.where(np.arange(1200) < 3, None, adata.obs["perturbation"])
    adata.obsm["protein_counts"] = adata.to_df().iloc[:, -60:]
    some = np.arange(700)
    hits = tl.hits(adata, FULL, indices=some)
    proteins = tl.proteins(adata, FULL, indices=some)
    screen = tl.prepare(adata, FULL, indices=some)
    adata.strings_to_categoricals()
    assert_same([tl.hits(adata, screen), tl.proteins(adata, screen)], [hits, proteins])


def test_scanpys_slot_is_whole_when_listed_genes_go_to_a_file(cells, tmp_path, monkeypatch):
    monkeypatch.setattr("scident.tl._gene_table.LEADING_GENES", 20)
    monkeypatch.setattr("scident.tl._gene_table._LEADING_TARGETS", 1)
    monkeypatch.setattr("scident.tl._scanpy_slot._SLOT_TARGETS", 1)
    adata = cells.copy()
    screen = tl.prepare(adata, FULL)
    # Without the genes that it moves, the strongest target is no longer the first.
    unmoved = list(adata.var_names[np.arange(150) % 10 > 0])
    tl.genes(adata, screen, gene_list=unmoved, key_added="whole")
    tl.genes(adata, screen, gene_list=unmoved, key_added="short", out=tmp_path / "genes.parquet")
    np.testing.assert_array_equal(adata.uns["short"]["pvals"], adata.uns["whole"]["pvals"])


def test_a_machine_that_hides_its_memory_refuses_nothing(monkeypatch):
    def hidden(*_):
        raise PermissionError

    for name in "psutil.virtual_memory", "psutil.Process", "shutil.disk_usage":
        monkeypatch.setattr(name, hidden)
    _limits.Need(1e15, 1e15).require("A test", "give up")


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_jobs_memory_limit_refuses_before_the_counts_are_read(cells, tmp_path, monkeypatch, line, file):
    (tmp_path / "own").write_text(f"{line}\n", encoding="utf-8")
    (tmp_path / file).parent.mkdir(parents=True)
    monkeypatch.setattr(_limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_limits, "_OWN_CGROUPS", tmp_path / "own")
    (tmp_path / file).write_text("max\n", encoding="utf-8")
    tl.prepare(cells, FULL)
    (tmp_path / file).write_text(f"{10**8}\n", encoding="utf-8")
    monkeypatch.setattr("scident._screen._screen.Store", None)
    with pytest.raises(ValueError, match=r"needs about .* GB more memory, and the memory limit of this job"):
        tl.prepare(cells, FULL)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_limit_on_address_space_refuses_a_screen_of_many_targets():
    script = """
import resource, anndata, numpy as np, psutil, scident
adata = anndata.AnnData(np.ones((4000, 3000), np.float32), {"target": (np.arange(4000) // 2).astype(str)})
prepare = scident.tl.prepare
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 3 * 10**8, -1))
prepare(adata, scident.Design(perturbation_key="target", control="0"))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "the limit on address space (ulimit -v) leaves" in run.stderr


@pytest.mark.parametrize(
    ("options", "fix"), [({"train": True}, "train no model"), ({"groupby": "group"}, "leave out groupby")]
)
def test_a_run_is_refused_if_only_its_model_or_its_groups_would_not_fit(cells, monkeypatch, options, fix):
    cells = cells.copy()
    cells.obs["group"] = np.arange(cells.n_obs) % 2
    needs = []
    with monkeypatch.context() as patch:
        patch.setattr(_limits.Need, "require", lambda need, *_: needs.append(need.memory))
        patch.setattr("scident.tl.audit", None)
        with pytest.raises(TypeError, match="NoneType"):
            analyse(cells, DESIGN(), train=False, progress=False)
    monkeypatch.setattr(_limits, "_free_memory", lambda: max(needs))
    with pytest.raises(ValueError, match=f"The run needs about .* {fix}"):
        analyse(cells, DESIGN(), progress=False, **{"train": False, **options})


def test_a_run_with_a_long_table_writes_every_gene_and_finds_the_same_pathways(cells, scratch, monkeypatch):
    monkeypatch.setattr("scident._steps.programmes", lambda *_: {})
    monkeypatch.setattr("scident.tl._gene_table.LEADING_GENES", 100)
    monkeypatch.setattr("scident.tl._gene_table._LEADING_TARGETS", 0)
    monkeypatch.setattr("scident._steps.MAX_GENE_ROWS", 500)
    sets = {"tenths": list(cells.var_names[::10]), "others": list(cells.var_names[1::10])}
    results = analyse(cells, DESIGN(), train=False, progress=False, gene_sets=sets)
    whole = tl.genes(cells, DESIGN(), key_added=None)
    assert len(results.genes) < len(whole)
    pd.testing.assert_frame_equal(results.target_pathways, tl.enrichment(whole, sets))
    shown = listings(results)
    for name, key in ("targets", "perturbation"), ("measured", "gene"):
        counts = shown[name].rows.set_index(key)["n_tested"]
        assert counts[counts > 0].to_dict() == whole[key].value_counts().to_dict()
    page = pack({"genes": shown["genes"]}, {"genes": {"qvalue": "p"}}, 0.05, None)["genes"]
    assert page["n_left_out"] == (whole["qvalue"] > 0.05).sum()
    files = writers(results, "a screen")
    for name in "genes.parquet", "fold_changes.h5ad":
        files[name](scratch.parent / name)
    np.testing.assert_array_equal(
        pd.read_parquet(scratch.parent / "genes.parquet")["pvalue"], whole["pvalue"]
    )
    changes = anndata.read_h5ad(scratch.parent / "fold_changes.h5ad", backed="r")["B"].to_df().loc["B"]
    expected = whole.query("perturbation == 'B'")
    np.testing.assert_allclose(changes[expected["gene"].astype(str)], expected["log2_fold_change"], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_command_sends_its_tests_to_a_scheduler(cells, scident, scratch, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("scident._steps.programmes", lambda *_: {})
    monkeypatch.setattr("scident.report._outputs._page.render", lambda *_, **__: "")
    cells.write_h5ad("screen.h5ad")
    line = "run screen.h5ad --perturbation-key perturbation --control control --no-model --out out"
    options = {
        "n_workers": 1,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(processes=False, protocol="tcp", **options) as cluster:
        assert not scident(f"{line} --scheduler {cluster.scheduler_address}")
        assert cluster.workers[0].state.executed_count > 0
    expected = tl.hits(cells, DESIGN(batch_key="lane"))["pvalue"]
    np.testing.assert_allclose(pd.read_csv("out/hits.csv", index_col=0)["pvalue"], expected, rtol=1e-5)
