// A combination of targets, against the sum of its singles.

const SUMMED_GENES = 10;

// What is said of a pair before its own test against the controls.
function pairAnswer(name, rows) {
  if (!rows.interactions) return "";
  const get = (column) => tables.interactions.get(column, rows.interactions[0]);
  const parts = singles(name);
  const sum = `the sum of ${parts.join(" and ")}`;
  const missing = parts.filter((part) => !tables.targets.where("perturbation", part).length);
  const size = get("magnitude") === null ? "" : ` In the genes that those move, its response is ${FORMATS.number(get("magnitude"))} times the sum’s.`;
  const verdicts = {
    interaction: `It differs from ${sum}.${size}`,
    "no departure found": `No difference from ${sum} was found.${size}`,
    "single missing": `It cannot be compared with ${sum}: no cells have ${missing.join(" or ") || "one of them"} alone.`,
  };
  return `${verdicts[get("status")] ?? `It was not compared with ${sum} (${get("status")}).`} Against the controls: `;
}

// The pair's most significant genes, each with its change under the singles.
function pairSum(name) {
  const genes = tables.genes;
  if (!genes || !tables.interactions?.where("perturbation", name).length) return null;
  const changesOf = (target) => new Map(genes.where("perturbation", target).map((row) => [genes.get("gene", row), genes.get("log2_fold_change", row)]));
  const parts = singles(name);
  const alone = parts.map(changesOf);
  const together = changesOf(name);
  const leading = [name, ...parts].flatMap((target) => genes.where("perturbation", target).filter((row) => isFound(genes, row)));
  const shown = [...new Set(genes.sorted(leading, "qvalue").map((row) => genes.get("gene", row)))].slice(0, SUMMED_GENES);
  if (!shown.length) return null;
  const labels = ["gene", ...parts.map(short), "sum", short(name)];
  const lines = shown.map((gene) => {
    const values = alone.map((changes) => changes.get(gene) ?? null);
    const sum = values.includes(null) ? null : values.reduce((a, b) => a + b);
    const numbers = [...values, sum, together.get(gene) ?? null].map((value) => (value === null ? null : FORMATS.number(value)));
    return html("tr", {}, [link("gene", gene, short(gene)), ...numbers].map((content, i) => html("td", { "data-label": labels[i], class: "compact" }, content)));
  });
  return html(
    "div",
    { class: "table", "data-name": "sum" },
    html("h3", {}, "The pair and its singles"),
    html("p", { class: "note" }, "The log2 fold changes of the genes that changed most surely. If the singles add up, the last two columns agree."),
    html("table", {}, html("thead", {}, html("tr", {}, labels.map((label) => html("th", { scope: "col" }, label)))), html("tbody", {}, lines)),
  );
}
