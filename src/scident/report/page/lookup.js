// All that the report knows of one name: a sentence, figures, and its rows of every table.

const SIMILAR_NAMES = 15;
const LISTED_NAMES = 50;
// The table with a row for each name of a kind, and the other tables in the order of their interest.
const HOMES = { target: "targets", gene: "measured", programme: "programmes", cluster: "clusters" };
const ORDER = [
  "targets", "contrasts", "interactions", "target_pathways", "guides", "cis", "chromosome_loss", "working_targets",
  "dose_drugs_by_group", "dose_drugs", "dose_points_by_group", "dose_points", "time_targets", "time_points",
  "shifts", "heterogeneity", "hits_by_group", "group_interactions", "dose_genes", "genes", "working_genes", "network",
  "contrast_genes", "signatures", "time_genes", "genes_by_group", "heterogeneity_markers", "heterogeneity_genes",
  "group_interaction_genes", "replicate_hits", "abundance", "proteins", "programme_genes", "programme_pathways",
  "activities", "activities_by_group", "dose_programmes", "signatures_by_group", "group_interaction_signatures", "proteins_by_group",
  "group_interaction_proteins", "interactions_by_group", "guides_by_group", "replicate_genes", "time_gene_points", "dose_gene_points",
];

const kindInWords = (kind) => ({ signature: "gene set", group: "group of cells" })[kind] ?? kind;

function facts(table, row, without) {
  const columns = table.columns.filter(({ name }) => !without.includes(name) && table.codes[name][row]);
  const pairs = columns.flatMap((column) => [html("dt", {}, column.label), html("dd", {}, cellContent(table, column, row))]);
  return columns.length ? [html("dl", { class: "pairs facts" }, pairs), key(table, columns, [row])] : [];
}

const subjectColumn = (table, kind) => table?.columns.find((column) => column.kind === kind && !column.detail)?.name;

// Tables come in the order of their targets and groups, so rows that span several are put best first here.
function rowsOf(table, kind, name) {
  const rows = table.where(subjectColumn(table, kind), name);
  if ((kind === "target" && !("group" in table.codes && "result" in table.codes)) || table.name === "targets") return rows;
  if ("qvalue" in table.codes) return table.sorted(rows, "qvalue");
  if (!("activity" in table.codes)) return rows;
  const size = (row) => Math.abs(table.get("activity", row));
  return rows.sort((a, b) => size(b) - size(a));
}

// A name's row in its own table, and its rows of the others.
function gathered(kind, name) {
  const home = tables[HOMES[kind]];
  const [row] = home ? rowsOf(home, kind, name) : [];
  const rows = {};
  for (const table of ORDER.map((each) => tables[each])) {
    const found = table !== home && subjectColumn(table, kind) ? rowsOf(table, kind, name) : [];
    if (found.length) rows[table.name] = found;
  }
  return [row, rows];
}

function article({ kind, name }) {
  const home = tables[HOMES[kind]];
  const [row, rows] = gathered(kind, name);
  const said = [subjectColumn(home, kind), "status", "n_tested", "n_up", "n_down", "n_drugs", "n_drugs_tested", "n_in_groups", "n_small", "largest_log2_fold_change", "largest_perturbation", "own_log2_fold_change"];
  const views = Object.entries(rows).map(([each, own]) =>
    tableView(tables[each], own, { without: subjectColumn(tables[each], kind), subject: name }),
  );
  const missing = ["target", "gene"].includes(kind) && !rows.genes && tables.genes && leftOut(tables.genes);
  return html(
    "article",
    { "data-kind": kind },
    html("h1", {}, name, " ", html("small", {}, rows.contrasts ? "contrast" : kindInWords(kind))),
    html("p", { class: "box answer" }, ANSWERS[kind](row, rows)),
    kind === "target" && pairSum(name),
    row !== undefined && facts(home, row, said),
    missing && html("p", { class: "note" }, missing),
    html("div", { class: "figures" }, FIGURES[kind](name, rows)),
    kind === "target" && cellMaps(name),
    views,
  );
}

function nothingFound(text, hasSimilar) {
  const parts = singles(text);
  const known = parts.flatMap(exactly).filter(({ kind }) => kind === "target");
  if (parts.length > 1 && known.length) {
    const links = known.flatMap(({ kind, name }) => [" ", link(kind, name)]);
    return html("p", { class: "box answer" }, `The screen has no cells with the combination “${text}”. By itself it has:`, links);
  }
  if (hasSimilar) return html("p", { class: "box answer" }, `Nothing is named exactly “${text}”. Choose one of the names below.`);
  const lack = contents.knowsAllGenes ? "Not measured" : "Not tested";
  return html("p", { class: "box answer" }, `${lack}, if “${text}” is a gene, though it may go by another symbol. No target, guide, group or tested gene set has that name either.`);
}

// A list that was pasted gets a line for each name. A text in which nothing is known is taken for one name.
function listed(text) {
  const parts = [...new Set(text.split(/[,;\t]/).flatMap((part) => (exactly(part).length ? [part.trim()] : part.split(/\s+/))))].filter(Boolean);
  const answers = parts.slice(0, LISTED_NAMES).map((part) => [part, exactly(part)]);
  if (!answers.some(([, found]) => found.length)) return null;
  const lines = answers.flatMap(([part, found]) =>
    found.length
      ? found.map(({ kind, name }) => [link(kind, name, `${name} (${kindInWords(kind)})`), ANSWERS[kind](...gathered(kind, name))])
      : [[part, contents.knowsAllGenes ? "Not measured, and no target." : "Not tested, and no target."]],
  );
  return html(
    "section",
    { id: "listed" },
    html("dl", { class: "pairs" }, lines.flatMap(([name, answer]) => [html("dt", {}, name), html("dd", {}, answer)])),
    parts.length > LISTED_NAMES && html("p", { class: "note" }, `These are the first ${LISTED_NAMES} of ${integer(parts.length)} names.`),
  );
}

// With a kind, the text is the very name of a link. Otherwise it is what was typed.
function lookup(text, kind) {
  const { exact, others } = search(text);
  const similar = kind ? others.filter((entry) => kind === "target" && entry.kind === kind && entry.name !== text) : others;
  const shown = isKnown(kind, text) ? [{ kind, name: text }] : exact;
  const links = (found) => found.map((entry) => link(entry.kind, entry.name, `${entry.spelling} (${entry.spelling === entry.name ? kindInWords(entry.kind) : entry.name})`));
  const namesakes = exact.length > 1 ? exact.filter((entry) => shown.length > 1 || identity(entry) !== identity(shown[0])) : [];
  const more = html(
    "p",
    { class: "names note similar" },
    `Names like “${text.trim()}”:`,
    links(similar.slice(0, SIMILAR_NAMES)),
    similar.length > SIMILAR_NAMES && html("span", {}, `and ${integer(similar.length - SIMILAR_NAMES)} more`),
  );
  return [
    html("p", { class: "names" }, html("a", { href: "#top", class: "more" }, "← The whole report"), links(namesakes)),
    !shown.length && (listed(text) ?? nothingFound(text.trim(), similar.length > 0)),
    similar.length > 0 && more,
    ...shown.map(article),
  ].filter(Boolean);
}
