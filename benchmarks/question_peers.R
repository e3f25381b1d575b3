# An interaction by edgeR or DESeq2, or gene sets by limma's fry, on the tables of tl.pseudobulk.
#
# Usage: Rscript benchmarks/question_peers.R METHOD FORMULA FOLDER. FOLDER has counts.csv and samples.csv, and
# for fry sets.csv. The formula's last coefficient is tested, and the answer is written to result.csv.
arguments <- commandArgs(trailingOnly = TRUE)
file <- function(name) file.path(arguments[3], name)
counts <- as.matrix(read.csv(file("counts.csv"), row.names = 1))
samples <- read.csv(file("samples.csv"), row.names = 1, colClasses = "factor")
samples$perturbation <- relevel(samples$perturbation, "control")
design <- model.matrix(terms(as.formula(arguments[2]), keep.order = TRUE), samples)
design <- design[, sort(qr(design)$pivot[seq_len(qr(design)$rank)])]

if (arguments[1] == "DESeq2") {
  fit <- DESeq2::DESeq(DESeq2::DESeqDataSetFromMatrix(counts, samples, design), quiet = TRUE)
  found <- DESeq2::results(fit, name = tail(DESeq2::resultsNames(fit), 1), alpha = 0.05)
  result <- data.frame(feature = rownames(found), pvalue = found$pvalue, qvalue = found$padj)
} else {
  cells <- edgeR::DGEList(counts)
  kept <- if (arguments[1] == "fry") rowSums(counts) >= 10 else edgeR::filterByExpr(cells, design)
  cells <- edgeR::estimateDisp(edgeR::calcNormFactors(cells[kept, , keep.lib.sizes = FALSE]), design)
  if (arguments[1] == "fry") {
    sets <- read.csv(file("sets.csv"))
    found <- limma::fry(cells, limma::ids2indices(split(sets$gene, sets$signature), rownames(cells)), design)
  } else {
    found <- edgeR::glmQLFTest(edgeR::glmQLFit(cells, design, robust = TRUE))$table
  }
  result <- data.frame(feature = rownames(found), pvalue = found$PValue, qvalue = p.adjust(found$PValue, "BH"))
}
write.csv(result, file("result.csv"), row.names = FALSE)
