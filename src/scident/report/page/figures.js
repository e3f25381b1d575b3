// Which figures a look-up has, and the values that they draw.

const DRAWN_DRUGS = 4;

function changes(table, rows, nameOf) {
  return rows.map((row) => {
    const value = table.get("log2_fold_change", row);
    const margin = table.get("margin", row);
    const qvalue = table.get("qvalue", row);
    return { name: nameOf(row), value, low: value - margin, high: value + margin, qvalue, found: isFound(table, row) };
  });
}

function intervals(table, rows, nameColumn, columnName) {
  const column = table?.columns.find(({ name }) => name === columnName);
  return (column ? rows : []).map((row) => {
    const [low, high] = column.interval.map((name) => table.get(name, row));
    return { name: table.get(nameColumn, row), value: table.get(columnName, row), low, high, found: low > 0 || high < 0 };
  });
}

function byDose(title, axis, table, rows) {
  const points = rows.map((row) => {
    const [dose, value, margin, fitted] = ["dose", "effect", "margin", "fitted"].map((column) => table.get(column, row));
    return { dose, value, margin, fitted };
  });
  return rows.length ? doseCurve(title, table.get("dose_unit", rows[0]), axis, points.sort((a, b) => a.dose - b.dose)) : null;
}

const INTERVALS = "with 95% intervals. Colour marks a significant change.";

function byTarget(name, table, rows) {
  const estimates = changes(table, rows ?? [], (row) => table.get("perturbation", row));
  return forest(`Who changes ${short(name)}`, "log2 fold change", `The targets from the most significant, ${INTERVALS}`, estimates);
}

const FIGURES = {
  target: (name, rows) => [
    byDose(`${short(name)} by dose`, "log2 change of leading genes", tables.dose_points, rows.dose_points ?? []),
    volcano(
      `Genes of ${short(name)}`,
      tables.genes?.n_left_out ? "Only significant genes are drawn." : "Each point is a gene. Colour marks a significant change.",
      changes(tables.genes, rows.genes ?? [], (row) => tables.genes.get("gene", row)).filter(({ value }) => value !== null),
    ),
    forest(
      `Guides of ${short(name)}`,
      "own gene, log2 fold change",
      "Each guide’s change in the gene that it aims at. Colour marks a 95% interval that excludes 0.",
      intervals(tables.guides, rows.guides ?? [], "guide", "own_log2_fold_change"),
    ),
    forest(
      `${short(name)} in each group`,
      "strength (typical log2 fold change)",
      "The root mean square change of the target’s responding genes in each group. Colour marks a hit.",
      (rows.hits_by_group ?? []).map((row) => {
        const [group, value, status] = ["group", "strength", "status"].map((column) => tables.hits_by_group.get(column, row));
        return { name: group, value, found: status === "hit" };
      }),
    ),
  ],
  gene: (name, rows) => {
    const table = tables.genes_by_group;
    const best = (rows.genes_by_group ?? []).slice(0, 1).map((row) => table.get("perturbation", row));
    const byGroup = best.map((target) => {
      const own = rows.genes_by_group.filter((row) => table.get("perturbation", row) === target);
      const estimates = changes(table, own, (row) => table.get("group", row));
      return forest(`${short(name)} with ${short(target)}`, "log2 fold change", `The change in each group, ${INTERVALS}`, estimates);
    });
    const curves = (rows.dose_genes ?? []).slice(0, DRAWN_DRUGS).map((row) => {
      const drug = tables.dose_genes.get("perturbation", row);
      const own = (rows.dose_gene_points ?? []).filter((point) => tables.dose_gene_points.get("perturbation", point) === drug);
      return byDose(`${short(name)} with ${short(drug)}`, "log2 fold change", tables.dose_gene_points, own);
    });
    return [...curves, byTarget(name, tables.genes, rows.genes), ...byGroup];
  },
  protein: (name, rows) => [byTarget(name, tables.proteins, rows.proteins)],
  programme: (name, rows) => {
    const table = tables.programme_genes;
    const weights = (rows.programme_genes ?? []).map((row) => ({ name: table.get("gene", row), value: table.get("weight", row), found: true }));
    const activities = intervals(tables.activities, rows.activities ?? [], "perturbation", "activity");
    return [
      forest(`Genes of ${short(name)}`, "weight (log2)", "Each gene’s change at an activity of 1.", weights),
      forest(`Who switches ${short(name)}`, "activity", "Colour marks a 95% interval that excludes 0.", activities),
    ];
  },
  cluster: () => [],
};
