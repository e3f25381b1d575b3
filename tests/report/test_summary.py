"""The findings and the verdict."""

from dataclasses import replace

import pytest


def test_the_summary_has_every_finding_and_caution_in_a_few_lines(results, folder):
    lines = (folder / "summary.txt").read_text(encoding="utf-8").splitlines()
    assert len(lines) <= 20
    assert lines[0].startswith("6 of 8 tested perturbations changed expression")
    assert "held with any one guide left out" in lines[1]
    assert "No test (few cells) for 1: rare." in lines[2]
    assert "of 59 tested genes changed" in lines[3]
    assert results.cautions()
    assert {*results.findings(), *(f"Caution: {line}" for line in results.cautions())} < set(lines)


def test_every_cluster_is_named(results):
    clusters = results.programmes.clusters
    [line] = [line for line in results.findings() if "of hits that act alike" in line]
    assert clusters.nunique() == 3
    assert all(target in line for target in clusters.index)
    for name, members in results.hits["effect"].groupby(results.programmes.cluster_names):
        assert name == f"{members.idxmax()}-like"


@pytest.mark.parametrize(
    ("field", "change", "level", "words"),
    [
        ("fdr", lambda fdr: fdr, "sound", "no check found a fault"),
        ("audit", lambda audit: replace(audit, concerns=["Odd."]), "care", "see the cautions"),
        ("genes", lambda genes: genes.assign(unit="cell"), "care", "Provisional"),
        ("self_check", lambda check: None, "care", "could not be checked"),
        ("self_check", lambda check: check.assign(pvalue=0.01), "unsound", "Do not rely"),
        ("self_check", lambda check: check.assign(n_genes_called=3), "unsound", "Do not rely"),
        ("hits", lambda hits: hits.assign(pvalue=float("nan")), "unsound", "No conclusion"),
    ],
)
def test_the_verdict_follows_the_checks(clean, field, change, level, words):
    verdict = replace(clean, **{field: change(getattr(clean, field))}).verdict()
    assert verdict.level == level
    assert words in verdict.text


def test_a_screen_in_which_no_own_gene_moved_may_have_failed(clean):
    assert "fell in 1 of 1 cases" in " ".join(clean.verdict().checks)
    unmoved = clean.guides.targets.assign(own_log2_fold_change=-0.01, own_qvalue=0.9)
    failed = replace(clean, guides=replace(clean.guides, targets=unmoved))
    assert failed.verdict().level == "care"
    assert "may have failed" in failed.cautions()[0]


def test_a_change_of_mix_is_a_finding_and_never_no_effect(results):
    hits = results.hits.copy()
    hits.loc["=1*1", "status"] = "change of mix"
    [line] = [line for line in replace(results, hits=hits).findings() if "=1*1" in line]
    assert line.startswith("1 perturbation changed the mix of cell types or states")


def test_a_hit_that_moved_only_its_own_gene_is_named_as_such(results):
    targets = results.guides.targets.copy()
    assert "only in the targeted gene" not in results.findings()[0]
    targets.loc["gene1", "verdict"] = "knocked down, no other effect"
    quiet = replace(results, guides=replace(results.guides, targets=targets))
    assert "only in the targeted gene" not in quiet.findings()[0]  # the table of genes has others
    own = replace(quiet, genes=results.genes.query("perturbation != 'gene1' or gene == 'gene1'"))
    assert own.findings()[0].endswith("Of these, 1 showed only in the targeted gene: gene1.")


def test_a_hit_in_no_cluster_is_named_too(results):
    found = results.programmes
    names = found.cluster_names.drop("B+twin")
    fewer = replace(found, clusters=found.clusters.drop("B+twin"), cluster_names=names)
    assert "Too weak to place: B+twin." in replace(results, programmes=fewer).summary()


def test_labels_are_not_called_guides(results):
    guides = results.guides.guides.drop_duplicates("perturbation")
    labels = replace(results.guides, guides=guides.assign(guide=guides["perturbation"]))
    assert " of 18 guides had a phenotype" in results.findings()[-2]
    assert " of 9 perturbations had a phenotype" in replace(results, guides=labels).findings()[-2]


@pytest.mark.parametrize(("n_false", "level"), [(2, "sound"), (3, "unsound")])
def test_the_self_check_says_how_many_false_calls_pass(clean, n_false, level):
    """Of six tests at 5%, two or more are false with a probability of 0.033, and three or more with 0.002."""
    pvalue = [0.5] * 4 + [0.01] * n_false + [0.5] * (6 - n_false)  # four shuffles, and the control guides
    verdict = replace(clean, self_check=clean.self_check.assign(pvalue=pvalue)).verdict()
    assert f"{n_false} had p under 0.05 (chance gives 0 to 2)" in verdict.checks[0]
    assert verdict.level == level


def test_the_self_check_says_that_one_clear_hit_in_a_shuffle_failed_it(clean):
    verdict = replace(clean, self_check=clean.self_check.assign(pvalue=[1e-9] + [0.5] * 9)).verdict()
    assert verdict.level == "unsound"
    assert "far stronger than chance" in verdict.checks[0]
    assert "far stronger" not in clean.verdict().checks[0]


def test_a_large_change_leads_a_slight_one_that_is_a_little_surer(results):
    genes = results.genes.query("perturbation == 'twin'").head(2)
    genes = genes.assign(gene=["steady", "induced"], pvalue=[1e-7, 1e-5])
    genes = genes.assign(log2_fold_change=[-9, 6], log2_fold_change_shrunk=[-0.3, 6])
    assert replace(results, genes=genes).targets().loc["twin", "leading"] == "induced↑ steady↓"
