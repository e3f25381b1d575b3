"""The report's size, and the time that it takes to open and to search, for made-up tables of 10,000 targets.

    python benchmarks/large_report.py [--targets 10000] [--genes 2000] [--changed 0.05]

It needs playwright and chromium. The times are the browser's CPU time.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from scident import report, tl


def made_up(n_targets, n_genes, changed, seed=0):
    """Return results in which about this share of the gene tests is significant, with random values."""
    rng = np.random.default_rng(seed)
    targets = pd.Index([f"TARGET{k}" for k in range(n_targets)], name="perturbation")
    # Half of the targets are hits, and a few of those hold most of the changes.
    is_hit = np.arange(n_targets) % 2 == 0
    weight = rng.exponential(size=n_targets) * is_hit
    n_changed = np.minimum(n_genes * changed * weight / weight.mean(), n_genes).round()
    found = (np.arange(n_genes) < n_changed[:, None]).ravel()
    qvalue = np.where(found, 0.05 * 10 ** -rng.exponential(3, found.size), rng.uniform(0.051, 1, found.size))
    qvalue = np.sort(qvalue.reshape(n_targets, n_genes)).ravel()
    error = rng.lognormal(-1.5, 0.6, found.size)
    score = np.where(found, 3 + rng.exponential(2, found.size), 1) * rng.normal(size=found.size)
    order = rng.permuted(np.tile(np.arange(n_genes), (n_targets, 1)), axis=1).ravel()
    genes = {
        "perturbation": pd.Categorical.from_codes(np.repeat(np.arange(n_targets), n_genes), targets),
        "gene": pd.Categorical.from_codes(order, [f"GENE{j}" for j in range(n_genes)]),
        "log2_fold_change": score * error,
        "log2_fold_change_shrunk": score * error,
        "standard_error": error,
        "score": score,
        "pvalue": qvalue / 10,
        "surely_small": qvalue > 0.5,
        "qvalue": qvalue,
        "qvalue_screen": np.minimum(qvalue * rng.uniform(0.5, 3, found.size), 1),
        "unit": pd.Categorical.from_codes(np.zeros(found.size, int), ["guide"]),
    }
    effect = 0.2 + weight
    hits = {
        "effect": effect,
        "effect_low": effect - 0.2,
        "effect_high": effect + 0.2,
        "pvalue": np.where(is_hit, 1e-4, 1) * rng.random(n_targets),
        "qvalue": np.where(is_hit, 1e-3, 0.5),
        "n_cells": rng.integers(50, 400, n_targets),
        "status": np.where(is_hit, "hit", "no effect found"),
    }
    hits = pd.DataFrame(hits, targets)
    guides = pd.DataFrame({"perturbation": targets.repeat(4), "n_cells": 40, "efficiency": 0.5})
    guides["guide"] = guides["perturbation"] + "_g" + (guides.index % 4).astype(str)
    lanes = pd.DataFrame({"lane": ["all"], "n_controls": 9000, "n_perturbed": 2_000_000, "n_unassigned": 0})
    response = hits[["n_cells"]].assign(efficiency=0.5, separation=effect, false_call_rate=0.05)
    return report.Results(
        model=None,
        audit=tl.Audit(hits[["n_cells"]], guides, lanes.set_index("lane"), []),
        hits=hits,
        genes=pd.DataFrame(genes, copy=False),
        responders=tl.Responders(pd.DataFrame(), guides, response),
        programmes=None,
        interactions=pd.DataFrame(columns=["pvalue", "status"]),
        trust=None,
    )


def main():
    from playwright.sync_api import sync_playwright

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", type=int, default=10_000)
    parser.add_argument("--genes", type=int, default=2000)
    parser.add_argument("--changed", type=float, default=0.05)
    options = parser.parse_args()
    results = made_up(options.targets, options.genes, options.changed)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder) / "report.html"
        start = time.process_time()
        report.write(results, path)
        print(f"{path.stat().st_size / 1e6:.1f} MB, written in {time.process_time() - start:.1f} s")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def seconds():
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

        page.goto(path.as_uri(), timeout=120_000)
        page.wait_for_selector("#search:enabled", timeout=120_000)
        print(f"opened in {seconds():.1f} s. {page.text_content('#left-out')}")
        for name in "T", "TARGET42", "GENE7", "TARGET42_g1", "ABSENT":
            start = seconds()
            page.fill("#search", name)
            answer = page.inner_text(".answer")
            print(f"{name}: {1000 * (seconds() - start):.0f} ms. {answer}")


if __name__ == "__main__":
    main()
