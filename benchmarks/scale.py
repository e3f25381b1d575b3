"""Time, peak memory and hits of the tests in large screens. Run it on a quiet Linux machine.

Usage: python benchmarks/scale.py [SECTION ...] [--folder FOLDER] [--shrink N]

The simulated screens are kept in the folder, and take 12 GB. ``--shrink`` divides their cells and targets.
``SCIDENT_PEER_PYTHON`` names the Python of an environment with illico, statsmodels and pysceptre.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import anndata
import large_screen
import pandas as pd
import store

from scident import Design, io, tl

# Cells, genes and targets.
GENOME = 1_000_000, 8000, 10_000
MEDIUM = 108_000, 8000, 1000
DEEP = 432_000, 8000, 1000
BASE = 50_000, 1000, 200
DESIGN = Design(**large_screen.DESIGN)


def screen(size):
    n_cells, n_genes, n_targets = size[0] // OPTIONS.shrink, size[1], size[2] // OPTIONS.shrink
    path = OPTIONS.folder / f"{n_cells}x{n_genes}x{n_targets}.h5ad"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        alone(large_screen.write, path.with_suffix(".partial"), n_cells, n_genes, n_targets)
        path.with_suffix(".partial").rename(path)
    return path


def alone(function, *arguments, **keywords):
    """Call a function in a new process, so that nothing else counts toward its peak."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def timed(work):
    wall = time.perf_counter()
    cpu = time.process_time()
    figures = work()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "seconds": time.perf_counter() - wall,
        "CPU seconds": time.process_time() - cpu,
        "peak GB": int(status["VmHWM"].split()[0]) * 1024 / 1e9,
        **figures,
    }


def scored(hits, obs):
    truth = obs.groupby("perturbation", observed=True)["responds"].first().drop("control")
    called = hits["status"][truth.index] == "hit"
    return {
        "planted hits found": f"{(called & truth).sum()} of {truth.sum()}",
        "false among hits": (called & ~truth).sum() / max(called.sum(), 1),
    }


def warm_up():
    """Compile the loops, or load them."""
    with tempfile.TemporaryDirectory() as folder:
        large_screen.write(path := Path(folder) / "small.h5ad", 2000, 500, 10)
        adata = anndata.read_h5ad(path)
    prepared = tl.prepare(adata, DESIGN)
    tl.hits(adata, prepared)
    tl.genes(adata, prepared)


def analyses(path, *, backed=True, shared=True, hits=True):
    """Hits and genes. From disk, the table of genes goes to a file."""
    warm_up()
    adata = io.read_backed(path) if backed else anndata.read_h5ad(path)

    def work():
        model = tl.prepare(adata, DESIGN) if shared else DESIGN
        figures = scored(tl.hits(adata, model), adata.obs) if hits else {}
        with tempfile.TemporaryDirectory() as folder:
            table = tl.genes(adata, model, out=Path(folder) / "genes.parquet" if backed else None)
        return figures | {"pairs": table["gene"].nunique() * table["perturbation"].nunique()}

    return timed(work)


def plain_pass(path):
    """Sum each gene, with anndata's own reader."""
    adata = anndata.read_h5ad(path, backed="r")
    return timed(lambda: {"counts": int(sum(block.sum(axis=0) for block, *_ in adata.chunked_X(4000)).sum())})


def on_cluster(path, n_workers):
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=n_workers, **options) as cluster, Client(cluster) as client:
        client.run(warm_up_worker)
        return analyses(path)


def warm_up_worker():
    from scident import _workers

    _workers._as_task(lambda _: warm_up(), None)


def peer(name, path):
    script = Path(__file__).with_name("scale_peers.py")
    command = [os.environ["SCIDENT_PEER_PYTHON"], "-W", "ignore", script, name, path]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def command(path, flags):
    """Time ``scident run``."""
    with tempfile.TemporaryDirectory() as folder:
        line = [
            sys.executable,
            "-c",
            "from scident.cli import main; main()",
            "run",
            path,
            "--out",
            f"{folder}/out",
        ]
        line += ["--perturbation-key", "perturbation", "--control", "control", *flags.split()]
        start = time.perf_counter()
        process = subprocess.Popen(line)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        if status:
            raise RuntimeError("scident run failed")
        figures = {
            "seconds": time.perf_counter() - start,
            "CPU seconds": usage.ru_utime + usage.ru_stime,
            "peak GB": usage.ru_maxrss * 1024 / 1e9,
        }
        obs = anndata.read_h5ad(path, backed="r").obs
        hits = pd.read_csv(f"{folder}/out/hits.csv", index_col=0)
        return figures | scored(hits, obs)


def run(flags=""):
    flags += " --batch-key lane --guide-key guide --continuous-covariate-keys stress"
    return {"scident run": command(screen(GENOME), flags)}


def run_no_model():
    return {"scident run --no-model": run("--no-model")["scident run"]}


def passes():
    path = screen(GENOME)
    alone(plain_pass, path)  # so that both find the file in the system's cache
    return {"one plain pass": alone(plain_pass, path), "hits and genes": alone(analyses, path)}


def illico():
    path = screen(MEDIUM)
    return {
        "illico": peer("illico", path),
        "hits and genes, after tl.prepare": alone(analyses, path, backed=False),
        "hits and genes, each from the design": alone(analyses, path, backed=False, shared=False),
    }


def sceptre():
    path = screen(MEDIUM)
    rows = {"pysceptre": peer("pysceptre", path), "genes": alone(analyses, path, backed=False, hits=False)}
    return {name: row | {"pairs a second": row["pairs"] / row["seconds"]} for name, row in rows.items()}


def memory():
    return {name: alone(analyses, screen(size)) for name, size in [("base", MEDIUM), ("4 x cells", DEEP)]}


def growth():
    sizes = {"base": BASE}
    for axis, name in enumerate(["cells", "genes", "targets"]):
        sizes[f"10 x {name}"] = tuple(n * (10 if k == axis else 1) for k, n in enumerate(BASE))
    return {name: alone(analyses, screen(size)) for name, size in sizes.items()}


def dask():
    """CPU time and memory are the client's."""
    return {f"Dask workers: {n}": alone(on_cluster, screen(DEEP), n) for n in (1, 2)}


SECTIONS = {f.__name__: f for f in (illico, sceptre, memory, growth, dask, passes, run_no_model, run)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--folder", type=Path, default=store.RESULTS / "screens")
    parser.add_argument("--shrink", type=int, default=1)
    OPTIONS = parser.parse_args()
    for section in OPTIONS.sections or SECTIONS:
        table = pd.DataFrame.from_dict(SECTIONS[section](), "index")
        table["time, over the first row's"] = table["seconds"] / table["seconds"].iloc[0]
        table = table.round(3).round(dict.fromkeys(["seconds", "CPU seconds"], 1))
        store.report(f"scale-{section}", table.astype(object).where(table.notna(), "").rename_axis(section))
