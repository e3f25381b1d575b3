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

// The fit is a row of the table of curves.
function byDose(title, [axis, unchanged], table, rows, fits, fit) {
  const points = rows.map((row) => {
    const [place, value, low, high, fitted] = ["dose", "value", "low", "high", "fitted"].map((column) => table.get(column, row));
    return { place, value, low, high, fitted };
  });
  const unit = rows.length ? table.get("dose_unit", rows[0]) : null;
  const ec50 = rows.length ? fits.get("ec50", fit) : null;
  const mark = ec50 && { place: ec50, value: table.get("halfway", rows[0]), name: `EC50 ${ec50}` };
  const hasTrend = points.some(({ fitted }) => fitted !== null);
  const caption = `Each dose against the controls, with a 95% interval. ${hasTrend ? "The line joins the fitted values." : "No trend was found."}`;
  return curve(title, caption, [unit ? `dose (${short(unit)})` : "dose", axis], points.filter(({ place }) => place > 0), { spaced: Math.log10, unchanged, mark });
}

// A curve for each group of cells, if there are groups: that of all cells together may fit none of them.
function drugCurves(name, rows) {
  const axis = ["% of its own full response", 0];
  if (!rows.dose_points_by_group) return [byDose(`${short(name)} by dose`, axis, tables.dose_points, rows.dose_points ?? [], tables.dose_drugs, rows.dose_drugs?.[0])];
  const [points, fits] = [tables.dose_points_by_group, tables.dose_drugs_by_group];
  return rows.dose_drugs_by_group.map((fit) => {
    const group = fits.get("group", fit);
    return byDose(`${short(name)} in ${short(group)}`, axis, points, rows.dose_points_by_group.filter((row) => points.get("group", row) === group), fits, fit);
  });
}

// The estimates are named by their times.
function byTime(title, axis, estimates) {
  const points = estimates.map((estimate) => ({ ...estimate, place: estimate.name, fitted: estimate.value }));
  const some = tables.time_gene_points?.n_left_out && axis === FOLD_CHANGE ? " Only significant times are drawn." : "";
  return curve(title, `Each time, with a 95% interval.${some}`, [contents.timeUnit ? `time (${contents.timeUnit})` : "time", axis], points);
}

const FOLD_CHANGE = "log2 fold change";
const INTERVALS = "with 95% intervals. Colour marks a significant change.";

function byTarget(name, table, rows) {
  const estimates = changes(table, rows ?? [], (row) => table.get("perturbation", row));
  return forest(`Who changes ${short(name)}`, "log2 fold change", `The targets from the most significant, ${INTERVALS}`, estimates);
}

// A feature's changes under the target of its first row, each named by a column.
function ofFirstTarget(table, rows, column, draw) {
  if (!rows) return null;
  const target = table.get("perturbation", rows[0]);
  const own = rows.filter((row) => table.get("perturbation", row) === target).sort((a, b) => a - b);
  return draw(short(target), changes(table, own, (row) => table.get(column, row)), own);
}

const byGroup = (name, table, rows) =>
  ofFirstTarget(table, rows, "group", (target, estimates) => forest(`${short(name)} with ${target}`, FOLD_CHANGE, `The change in each group, ${INTERVALS}`, estimates));

function byReplicate(name, rows) {
  const table = tables.replicate_genes;
  return ofFirstTarget(table, rows, "replicate", (target, estimates, own) => {
    const caption = "The change in each replicate, with 95% intervals. Colour marks one that excludes 0. At the right are the counts in a cell of median depth, controls → perturbed.";
    const note = (i) => ["mean_control", "mean"].map((column) => +table.get(column, own[i]).toPrecision(2)).join(" → ");
    return forest(`${short(name)} with ${target}, by replicate`, FOLD_CHANGE, caption, estimates.map((x, i) => ({ ...x, found: x.low * x.high > 0, note: note(i) })));
  });
}

function genesOf(name, table, rows) {
  const caption = table?.n_left_out ? "Only significant genes are drawn." : "Each point is a gene. The most significant are named, where there is room.";
  return volcano(`Genes of ${short(name)}`, caption, changes(table, rows ?? [], (row) => table.get("gene", row)).filter(({ value }) => value !== null));
}

const FIGURES = {
  target: (name, rows) => [
    ...drugCurves(name, rows),
    byTime(`${short(name)} over time`, "response, without own gene (s.d.)", intervals(tables.time_points, rows.time_points ?? [], "time", "response")),
    locus(
      `Genes near ${short(name)}`,
      `Each gene at its transcription start, ${INTERVALS} Genes with too few counts are left out.`,
      changes(tables.cis, rows.cis ?? [], (row) => tables.cis.get("gene", row)).map((x, i) => ({ ...x, place: tables.cis.get("distance", rows.cis[i]) / 1000 })),
    ),
    genesOf(name, tables.genes, rows.genes),
    genesOf(name, tables.contrast_genes, rows.contrast_genes),
    forest(
      `${short(name)} in each replicate`,
      "distance from controls (s.d.)",
      "The effect in each replicate. Colour marks a 95% interval that excludes 0.",
      intervals(tables.replicate_hits, rows.replicate_hits ?? [], "replicate", "effect"),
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
    const curves = (rows.dose_genes ?? []).slice(0, DRAWN_DRUGS).map((row) => {
      const drug = tables.dose_genes.get("perturbation", row);
      const own = (rows.dose_gene_points ?? []).filter((point) => tables.dose_gene_points.get("perturbation", point) === drug);
      return byDose(`${short(name)} with ${short(drug)}`, ["fold change", 1], tables.dose_gene_points, own, tables.dose_genes, row);
    });
    return [
      ...curves,
      byTarget(name, tables.genes, rows.genes),
      byReplicate(name, rows.replicate_genes),
      ofFirstTarget(tables.time_gene_points, rows.time_gene_points, "time", (target, estimates) => byTime(`${short(name)} with ${target}, over time`, FOLD_CHANGE, estimates)),
      byGroup(name, tables.genes_by_group, rows.genes_by_group),
    ];
  },
  protein: (name, rows) => [byTarget(name, tables.proteins, rows.proteins), byGroup(name, tables.proteins_by_group, rows.proteins_by_group)],
  signature: (name, rows) => [byTarget(name, tables.signatures, rows.signatures), byGroup(name, tables.signatures_by_group, rows.signatures_by_group)],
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
  group: () => [],
};
