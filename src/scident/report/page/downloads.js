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

function saveCsv(table, rows, name) {
  const columns = Object.keys(table.codes);
  const lines = [columns, ...rows.map((row) => columns.map((column) => table.get(column, row)))];
  const text = lines.map((fields) => `${fields.map(csvField).join(",")}\n`).join("");
  save(URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" })), `${name}.csv`);
}
