// Taking figures and tables away.

function save(href, name) {
  html("a", { href, download: name.replace(/[^\p{L}\p{N}.+-]+/gu, "_") }).click();
}

function addDownload(figure) {
  const image = figure.querySelector("img");
  const button = html("button", { onclick: () => save(image.src, `${image.alt}.svg`) }, "Download SVG");
  figure.querySelector("figcaption").append(" ", button);
  return figure;
}

// Text that a spreadsheet would run as a formula gets an apostrophe first.
function csvField(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${value.replace(/^(?=\s*[=+@-])/, "'").replaceAll('"', '""')}"`;
}

// The columns have the names and the values that are shown, but an interval's ends get columns of their own.
function saveCsv(table, columns, rows, name) {
  const fields = columns.flatMap(({ name: own, label, kind, interval = [] }) => {
    const title = interval.length ? label.replace(/ \(95%\)$/, "") : label;
    const titles = [kind === "share" ? `${title} (%)` : title, `${title}, 95% low`, `${title}, 95% high`];
    const shown = (value) => (kind === "share" && value !== null ? parseFloat(FORMATS.share(value)) : value);
    return [own, ...interval].map((column, i) => [titles[i], (row) => shown(table.get(column, row))]);
  });
  const lines = [fields.map(([title]) => title), ...rows.map((row) => fields.map(([, value]) => value(row)))];
  const text = lines.map((line) => `${line.map(csvField).join(",")}\n`).join("");
  save(URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" })), `${name}.csv`);
}
