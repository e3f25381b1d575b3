"""Reading where genes and guides lie, and pairing them."""

import gzip

import anndata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DESIGN, SHARED

from scident import io, pp

GENES = [("ENSG01", "AAA", "1", 1000, 5000, "+"), ("ENSG02", "BBB", "1", 300_000, 400_000, "-")]
GENES += [("ENSG03", "CCC", "X", 7000, 9000, "+"), ("ENSG04", "DDD", "2", 5_000_000, 5_000_500, "+")]
STARTS = {"AAA": ["chr1", 1000], "BBB": ["chr1", 400_000], "CCC": ["chrX", 7000], "DDD": ["chr2", 5_000_000]}


def cells(labels=("AAA", "enh", "control"), genes=tuple(STARTS)):
    obs = pd.DataFrame({"perturbation": labels, "guide": [f"{x}_g" for x in labels]}).rename(index=str)
    return anndata.AnnData(np.ones((len(obs), len(genes)), "f4"), obs, pd.DataFrame(index=list(genes)))


def lines(template, header=""):
    fields = ("id", "name", "chr", "start", "end", "strand")
    rows = (dict(zip(fields, gene, strict=True)) for gene in GENES)
    return header + "".join(template.format(**row, middle=row["start"] + 100) + "\n" for row in rows)


GTF = '{chr}\th\tgene\t{start}\t{end}\t.\t{strand}\t.\tgene_id "{id}"; gene_version "2"; gene_name "{name}";'
EXON = 'chr{chr}\th\texon\tFROM\tTO\t.\t{strand}\t.\tgene_id "{name}"; transcript_id "t#1";'
FILES = {
    "ensembl.gtf": lines(
        GTF + "\n" + GTF.replace("\tgene\t{start}", "\texon\t{middle}"), "#!genome-build GRCh38\n"
    ),
    "gencode.gtf.gz": lines("chr" + GTF.replace("{id}", "{id}.12"), "##description: annotation\n"),
    "ucsc.gtf": lines(
        EXON.replace("FROM\tTO", "{start}\t{middle}") + "\n" + EXON.replace("FROM\tTO", "{middle}\t{end}")
    ),
    "genes.gff3": lines("{chr}\th\tgene\t{start}\t{end}\t.\t{strand}\t.\tID=gene:{id};Name={name}\n###"),
    "biomart.txt": lines(
        "{id}\t{name}\t{chr}\t{start}\t{end}\t{strand}1",
        "Gene stable ID\tGene name\tChromosome/scaffold name\tGene start (bp)\tGene end (bp)\tStrand\n",
    ).replace("+1", "1"),
    "sheet.csv": "Symbol;Chr;TSS\n"
    + "".join(f"{x};{c};{n:,}\n".replace(",", ".") for x, (c, n) in STARTS.items()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_a_genome_gives_the_same_starts(tmp_path, name):
    with (gzip.open if name.endswith("gz") else open)(tmp_path / name, "wt") as file:
        file.write(FILES[name])
    io.add_genome(adata := cells(), tmp_path / name)
    assert adata.uns["scident_genome"][["chromosome", "tss"]].T.to_dict("list") == STARTS


def placed(**keywords):
    genome = pd.DataFrame(STARTS, ["chromosome", "tss"]).T.rename_axis("symbol").assign(**keywords)
    io.add_genome(adata := cells(), genome)
    return adata


@pytest.mark.parametrize(
    "text",
    [
        "grna_id,grna_target,chr,start,end\nenh_g,enh,chr1,600000,600010\ncontrol_g,non-targeting,NA,NA,NA\n",
        "guide_id\tintended_target_name\tguide_chr\tguide_start\tintended_target_chr\tintended_target_start\t"
        "intended_target_end\nenh_g\tenh\tchr1\t9\tchr1\t600000\t600010\n",
        'target,locus\nenh,"chr1:600,000-600,010"\n',
        "Target;Chromosome;Start (hg38);End (hg38)\nenh;1;600.000;600.010\n",
        "target,chrom,position\nenh,NC_000001.11,600005\n",
        "target,chrom,position\nenh,1,600000\nenh,1,600010\n",
    ],
)
def test_guides_are_placed_as_tables_have_them(tmp_path, text):
    (tmp_path / "guides.csv").write_text(text)
    io.add_library(adata := placed(), tmp_path / "guides.csv")
    adata.write_h5ad(tmp_path / "cells.h5ad")
    pairs = pp.cis_pairs(anndata.read_h5ad(tmp_path / "cells.h5ad"), DESIGN(guide_key="guide"))
    assert pairs[["perturbation", "gene", "kind", "distance"]].to_numpy().tolist() == [
        ["AAA", "AAA", "own gene", 0],
        ["AAA", "BBB", "neighbour", 399_000],
        ["enh", "BBB", "element", -200_005],
    ]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ('library_reads\na,"1,520"\nb,980', [1520, 980]),
        ("Plasmid counts\na,1 520\nb,0", [1520, 0]),
        ("Library share (%)\na,12.500%\nb,0.125%", [12.5, 0.125]),
        ("library_counts\na,12.345\nb,1234.5", [12.345, 1234.5]),
    ],
)
def test_amounts_are_read_as_spreadsheets_show_them(tmp_path, column, expected):
    (tmp_path / "guides.csv").write_text(f"target,{column}\n")
    io.add_library(adata := cells(), tmp_path / "guides.csv")
    assert adata.uns["scident_library"]["amount"].tolist() == expected


@given(st.lists(st.integers(0, 60), min_size=2, max_size=12), st.data())
def test_pairs_follow_sceptres_rule(starts, data):
    spans = data.draw(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 9)), min_size=4, max_size=4))
    distance = data.draw(st.integers(1, 20))
    genome = pd.DataFrame({"tss": starts, "chromosome": np.arange(len(starts)) % 2 + 1}).rename("g{}".format)
    guides = pd.DataFrame({"target": [*"aabb"], "chr": [1, 1, 2, 2], "start": [x for x, _ in spans]})
    guides["end"] = [sum(span) for span in spans]
    adata = cells(["a", "b", "control"], genome.index)
    io.add_genome(adata, genome)
    io.add_library(adata, guides)
    expected = {
        (target, gene.Index)
        for target, rows in guides.groupby("target")
        for gene in genome.itertuples()
        if gene.chromosome == rows["chr"].iloc[0]
        and abs(gene.tss - (rows["start"].min() + rows["end"].max()) // 2) <= distance
    }
    pairs = pp.cis_pairs(adata, DESIGN(), distance=distance)
    assert set(zip(pairs["perturbation"], pairs["gene"], strict=True)) == expected


def test_an_enhancer_that_is_listed_with_its_gene_is_still_an_element():
    adata = placed()
    adata.uns |= {"guide_targets": ["AAA", "enh"], "guide_target_ids": ["AAA", "BBB"]}
    assert set(pp.cis_pairs(adata, DESIGN()).query("perturbation == 'enh'")["kind"]) == {
        "own gene",
        "neighbour",
    }
    io.add_library(adata, pd.DataFrame({"target": ["enh"], "locus": "chr1:450000"}))
    assert set(pp.cis_pairs(adata, DESIGN()).query("perturbation == 'enh'")["kind"]) == {"element"}


def test_a_name_can_hold_the_place_and_a_pair_has_both():
    adata = placed()
    adata.obs["perturbation"] = ["e_chrX:6000-6100", "CCC+DDD", "control"]
    pairs = pp.cis_pairs(adata, DESIGN()).set_index(["perturbation", "gene"])["distance"]
    assert pairs.to_dict() == {("CCC+DDD", "CCC"): 0, ("CCC+DDD", "DDD"): 0, ("e_chrX:6000-6100", "CCC"): 950}


@pytest.mark.parametrize(
    ("guides", "message"),
    [
        ({"target": ["enh"], "locus": "chr1:5", "build": "hg19"}, "are in GRCh37, and genome is in GRCh38"),
        (
            {"target": ["AAA", "CCC", "DDD"], "locus": ["1:900000", "X:900000", "2:10"]},
            "3 of 3 .* AAA is at chr1:1,000",
        ),
        ({"target": ["enh"], "chr": "CM000663.2", "start": 5}, "'CM000663.2', and genome calls"),
        ({"target": ["enh"], "chr": "1", "start": "soon"}, "'soon' under 'start'"),
        ({"target": ["enh"], "chr": 1, "start_hg19": 5, "start_hg38": 9}, "Keep those of the genome's build"),
        ({"target": ["enh"], "note": "none"}, "neither coordinates nor"),
        ({"target": ["enh"], "library_reads": -1.5}, "not their logarithms"),
    ],
)
def test_guides_that_do_not_fit_the_genome_are_refused(guides, message):
    adata = placed(build="GRCh38")
    with pytest.raises(ValueError, match=message):
        io.add_library(adata, pd.DataFrame(guides))
    assert "scident_library" not in adata.uns


def test_a_genome_that_cannot_serve_is_refused(tmp_path):
    with pytest.raises(ValueError, match="only 0 of the 4 genes"):
        io.add_genome(cells(), pd.DataFrame({"symbol": ["Xyz"], "chr": 1, "tss": 5}))
    with pytest.raises(ValueError, match="Add the column strand"):
        io.add_genome(cells(), pd.DataFrame({"symbol": ["AAA"], "chr": 1, "start": 5, "end": 900}))
    (tmp_path / "cut.gtf.gz").write_bytes(gzip.compress(FILES["ensembl.gtf"].encode())[:-30])
    with pytest.raises(ValueError, match="cut short"):
        io.add_genome(cells(), tmp_path / "cut.gtf.gz")
    with pytest.raises(ValueError, match="add_genome"):
        pp.cis_pairs(cells(), DESIGN())
    with pytest.raises(ValueError, match="No target has a place"):
        pp.cis_pairs(placed()[1:], DESIGN())


def test_the_two_human_builds_are_told_apart(shared):
    adata = shared("schraivogel2020_tapseq.h5ad")
    guides = pd.DataFrame({"guide": adata.uns["guide_names"], "target": adata.uns["guide_targets"]})
    guides["position"] = guides["guide"].str.extract(r"_[+-]_(\d+)")[0]
    io.add_library(adata, guides.assign(chr=8))
    old, new = (pd.read_csv(SHARED / f"genome/tss_grch{n}.csv.gz") for n in (37, 38))
    io.add_genome(adata, old)
    assert adata.uns["scident_notes"][-1].startswith("The builds agree")
    with pytest.raises(ValueError, match="different builds"):
        io.add_genome(adata, new)
