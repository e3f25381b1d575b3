# DESeq2 and edgeR on summed counts, each as its own manual recommends.
#
# Usage: Rscript benchmarks/gene_peers.R METHOD FOLDER RESULT.csv. FOLDER has counts.csv and samples.csv.
arguments <- commandArgs(trailingOnly = TRUE)
counts <- as.matrix(read.csv(file.path(arguments[2], "counts.csv"), row.names = 1))
samples <- read.csv(file.path(arguments[2], "samples.csv"), colClasses = "factor")
samples$perturbation <- relevel(samples$perturbation, "control")
formula <- if (nlevels(samples$block) > 1) ~ block + perturbation else ~perturbation

if (arguments[1] == "DESeq2") {
  fit <- DESeq2::DESeq(DESeq2::DESeqDataSetFromMatrix(counts, samples, formula), quiet = TRUE)
  test <- function(label) {
    found <- DESeq2::results(fit, contrast = c("perturbation", label, "control"), alpha = 0.05)
    data.frame(rownames(found), found$log2FoldChange, found$pvalue, !is.na(found$padj))
  }
} else {
  design <- model.matrix(formula, samples)
  cells <- edgeR::DGEList(counts)
  cells <- edgeR::calcNormFactors(cells[edgeR::filterByExpr(cells, design), , keep.lib.sizes = FALSE])
  fit <- edgeR::glmQLFit(edgeR::estimateDisp(cells, design), design, robust = TRUE)
  test <- function(label) {
    found <- edgeR::glmQLFTest(fit, coef = paste0("perturbation", label))$table
    data.frame(rownames(found), found$logFC, found$PValue, TRUE)
  }
}
columns <- c("perturbation", "gene", "log2_fold_change", "pvalue", "filtered_in")
tables <- lapply(levels(samples$perturbation)[-1], function(x) setNames(cbind(x, test(x)), columns))
write.csv(do.call(rbind, tables), gzfile(arguments[3]), row.names = FALSE)
