// The sentence with which a look-up opens. Each takes the name's own row, and its rows of the other tables.

const isFound = (table, row) => ["up", "down"].includes(table.get("result", row));

const outcome = (status) => `${status[0].toUpperCase()}${status.slice(1)}. ${meaning(status) ?? ""}`;

// A target is tested on all genes together, and then on each. The two can differ.
function disagreement(status, nChanged) {
  if (status === "hit" && !nChanged) return " The change shows in all genes together, and in no single one.";
  if (status === "no effect found" && nChanged) return " Take those as leads: all genes together show no change.";
  return "";
}

// Each guide is tested by itself too, and one may show what all of a target's cells together do not.
function loneGuides(status, rows) {
  const guides = (rows.guides ?? []).filter((row) => tables.guides.get("verdict", row) === "has a phenotype");
  if (status !== "no effect found" || !guides.length) return "";
  return ` Tested by itself, ${guides.map((row) => tables.guides.get("guide", row)).join(" and ")} had a phenotype. That is a lead, and may be off target.`;
}

// What the other tables say that changes how a target's own test is read.
function besides(row, rows) {
  const hitIn = (name) => (rows[name] ?? []).filter((own) => tables[name].get("status", own) === "hit").map((own) => tables[name].get("group", own));
  const differing = hitIn("group_interactions");
  const qvalue = "qvalue_two_guides" in tables.targets.codes ? tables.targets.get("qvalue_two_guides", row) : null;
  const isAlone = tables.targets.get("status", row) === "hit" && qvalue > contents.fdr;
  return (isAlone ? " It may rest on one guide." : "") + (differing.length ? ` Its response in ${differing.join(" and ")} differs from that in the reference group.` : "");
}

function drugAnswer(rows) {
  if (!rows.dose_drugs_by_group) return outcome(tables.dose_drugs.get("status", rows.dose_drugs[0]));
  const get = (column, row) => tables.dose_drugs_by_group.get(column, row);
  const potency = (row) => (get("ec50", row) ? `EC50 ${get("ec50", row)} ${get("dose_unit", row) ?? ""}`.trim() : get("status", row));
  return rows.dose_drugs_by_group.map((row) => `In ${get("group", row)}: ${potency(row)}.`).join(" ");
}

function controlAnswer() {
  const excluded = contents.excludedGuides.length ? ` These guides have an effect of their own, and do not count: ${contents.excludedGuides.join(", ")}.` : "";
  return `Controls, which the targets are compared with.${excluded}`;
}

function targetAnswer(row, rows) {
  const targets = tables.targets;
  if (rows.contrasts) return outcome(tables.contrasts.get("status", rows.contrasts[0]));
  if (row === undefined) return rows.dose_drugs ? drugAnswer(rows) : controlAnswer();
  const opening = pairAnswer(targets.get("perturbation", row), rows) + outcome(targets.get("status", row)) + besides(row, rows);
  const [tested, up, down] = ["n_tested", "n_up", "n_down"].map((column) => targets.get(column, row));
  if (!tested) return opening;
  const genes = `${opening} Of ${counted(tested, "tested gene")}, ${integer(up)} rose and ${integer(down)} fell.${disagreement(targets.get("status", row), up + down)}${loneGuides(targets.get("status", row), rows)}`;
  const own = targets.columns.find((column) => column.name === "own_log2_fold_change");
  if (!own) return genes;
  const change = cellText(targets, own, row);
  return `${genes} Its own gene ${change ? `has a log2 fold change of ${change}` : "was not measured"}.`;
}

// Whether changes that were not significant are ruled out, or only not shown.
function ruledOut(nSmall, nTested) {
  const size = `a log2 fold change of ${contents.smallChange}`;
  if (nSmall === null) return "";
  if (nSmall === nTested) return ` The data rule out ${size}.`;
  return ` The data cannot rule out ${size}${nSmall ? ` for ${integer(nTested - nSmall)} of them` : ""}.`;
}

function agreeing(rows) {
  const [row] = rows.replicate_genes ?? [];
  const get = (column) => tables.replicate_genes.get(column, row);
  const way = () => tables.genes.get("result", rows.genes.find((own) => tables.genes.get("perturbation", own) === get("perturbation")));
  return row === undefined || !rows.genes ? [] : [`With ${get("perturbation")} it is ${way()} in ${get("n_agree")} of ${counted(get("n_replicates"), "replicate")}.`];
}

const changedBy = (name) => (_, rows) => {
  const nFound = (rows[name] ?? []).filter((row) => isFound(tables[name], row)).length;
  return nFound ? `Changed by ${counted(nFound, "target")}.` : "No change was found. The table says where one is ruled out.";
};

function geneAnswer(row, rows) {
  const count = (column) => tables.measured.get(column, row);
  const [tested, up, down] = ["n_tested", "n_up", "n_down"].map(count);
  const parts = [];
  if (count("n_drugs_tested")) parts.push(`It follows the dose of ${integer(count("n_drugs"))} of ${counted(count("n_drugs_tested"), "tested drug")}.`);
  if (up || down) parts.push(`Changed by ${integer(up + down)} of ${counted(tested, "tested target")}: ${integer(up)} up and ${integer(down)} down.`);
  else if (tested && (count("n_drugs") || count("n_in_groups"))) parts.push(`No change was found in the overall test of any of ${counted(tested, "target")}.`);
  else if (tested) parts.push(`No change was found with any of ${counted(tested, "tested target")}.${ruledOut(count("n_small"), tested)}`);
  parts.push(...agreeing(rows));
  if (count("n_in_groups")) parts.push(`Within single groups of cells, it changes with ${counted(count("n_in_groups"), "target")}.`);
  return parts.join(" ") || "Measured, but not tested: too few cells express it, or it was not among the pairs to test.";
}

const ANSWERS = {
  target: targetAnswer,
  gene: geneAnswer,
  protein: changedBy("proteins"),
  signature: changedBy("signatures"),
  programme: (row) => {
    const caution = tables.programmes.get("caution", row);
    return `A set of genes that perturbations move together.${caution ? ` Caution, ${caution}: ${meaning(caution)}` : ""}`;
  },
  group: (_, rows) => {
    const count = (name, test) => (rows[name] ?? []).filter((row) => test(tables[name], row)).length;
    const nTested = count("hits_by_group", (table, row) => table.get("qvalue", row) !== null);
    const nHits = count("hits_by_group", (table, row) => table.get("status", row) === "hit");
    const within = rows.hits_by_group ? `Hits in these cells: ${integer(nHits)} of ${integer(nTested)} tested. ` : "";
    return within + (rows.abundance ? `Their share changed with ${counted(count("abundance", (table, row) => ["up", "down"].includes(table.get("status", row))), "target")}.` : "");
  },
  cluster: () => "Hits that change expression in the same direction.",
};
