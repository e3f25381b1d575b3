// The two maps of the cells, which the reader colours, and on which one target can be picked out.

const MAP_PIXELS = 800;
const MAP_NOTES = {
  background: ["Background", "Neighbours are alike in what controls vary in too, such as type or cycle. Targets should be mixed here."],
  salient: ["Response", "Neighbours responded alike. Cells that lie among the controls did not respond."],
};
// Points along viridis.
const RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];

function ramp(share) {
  const place = Math.min(Math.max(share, 0), 0.999) * (RAMP.length - 1);
  const [from, to] = RAMP.slice(Math.floor(place));
  return `rgb(${from.map((value, i) => Math.round(value + (to[i] - value) * (place % 1)))})`;
}

// Each distinct value's colour, and the key, for the cells that are shown.
function colouring({ palette, faint, leading }, cells, column, scale, rows) {
  const values = cells.values[column];
  const codes = rows.map((row) => cells.codes[column][row]).filter(Boolean);
  const dot = (colour, text) => html("span", {}, html("i", { style: `background: ${colour}` }), text);
  const rest = (n) => n < cells.n_rows && dot(faint, "others");
  if (scale) {
    codes.sort((a, b) => a - b);
    const [low, high] = [0.01, 0.99].map((share) => values[codes[Math.floor(share * codes.length)]] ?? 0);
    const start = Math.min(low, 0);
    const bar = html("i", { class: "ramp", style: `background: linear-gradient(to right, ${RAMP.map((rgb) => `rgb(${rgb})`)})` });
    const colours = values.map((value) => value !== null && ramp((value - start) / (high - start || 1)));
    return [colours, [html("span", {}, `${scale}: ${FORMATS.number(start)}`, bar, FORMATS.number(high)), rest(codes.length)]];
  }
  const counts = values.map(() => 0);
  for (const code of codes) counts[code]++;
  // The controls and the largest hits come first, and then the commonest labels.
  const rank = (code) => (column === "colour 0" && leading.indexOf(values[code]) + 1) || leading.length + 1;
  const commonest = [...counts.keys()].filter((code) => counts[code]).sort((a, b) => rank(a) - rank(b) || counts[b] - counts[a]).slice(0, palette.length);
  const colours = values.map((_, code) => palette[commonest.indexOf(code)]);
  return [colours, [...commonest.map((code) => dot(colours[code], values[code])), rest(commonest.reduce((n, code) => n + counts[code], 0))]];
}

function paint(canvas, cells, block, rows, colourOf) {
  const pen = canvas.getContext("2d");
  const radius = Math.min(Math.max(250 / Math.sqrt(rows.length), 2), 5);
  for (const row of rows) {
    const [x, y] = ["x", "y"].map((axis) => 10 + (MAP_PIXELS - 20) * cells.get(`${block} ${axis}`, row));
    pen.fillStyle = colourOf(row);
    pen.beginPath();
    pen.arc(x, MAP_PIXELS - y, radius, 0, 2 * Math.PI);
    pen.fill();
  }
}

function mapView(map, cells, picked = "") {
  const targets = cells.values["colour 0"];
  const carries = (name) => targets.map((label) => label !== null && (label === name || label.split(map.separator).includes(name)));
  const names = [...new Set(targets.slice(1).flatMap((label) => (isKnown("target", label) ? [label] : label.split(map.separator))))].sort();
  if (picked && !names.includes(picked)) return null;
  const choice = (options) => html("select", { onchange: draw }, options.map(([value, text]) => html("option", { value }, text)));
  const colour = choice(map.colours.map(({ label }, k) => [k, label]));
  const target = choice([["", "all cells"], ...names.map((name) => [name, name])]);
  const own = map.colours.findIndex(({ label }) => label === `where ${picked} acts`);
  target.value = picked;
  colour.value = Math.max(own, 0);
  const legend = html("p", { class: "names note legend" });
  const canvases = Object.keys(MAP_NOTES).map((block) => html("canvas", { width: MAP_PIXELS, height: MAP_PIXELS, role: "img", "data-block": block, "aria-label": `${MAP_NOTES[block][0]} map` }));

  function draw() {
    const column = `colour ${colour.value}`;
    const marks = carries(target.value);
    const rows = cells.all().filter((row) => !target.value || marks[cells.codes["colour 0"][row]]);
    const [colours, entries] = colouring(map, cells, column, map.colours[colour.value].scale, rows);
    const colourOf = (row) => colours[cells.codes[column][row]];
    legend.replaceChildren(...entries.filter(Boolean));
    for (const canvas of canvases) {
      canvas.getContext("2d").clearRect(0, 0, MAP_PIXELS, MAP_PIXELS);
      paint(canvas, cells, canvas.dataset.block, cells.all(), () => map.faint);
      paint(canvas, cells, canvas.dataset.block, rows.filter(colourOf), colourOf);
    }
  }

  draw();
  const figures = canvases.map((canvas) => {
    const [title, note] = MAP_NOTES[canvas.dataset.block];
    const button = html("button", { onclick: () => save(canvas.toDataURL(), `${title} map.png`) }, "Download PNG");
    return html("figure", {}, canvas, html("figcaption", {}, html("b", {}, `${title}. `), `${note} `, button));
  });
  const sampled = [
    cells.n_rows < map.n_cells && `${integer(cells.n_rows)} of ${integer(map.n_cells)} cells are shown, with more of the rare labels’.`,
    map.n_sampled < map.n_cells && `The maps were laid out on a sample of ${integer(map.n_sampled)}, and the other cells put among their nearest.`,
  ].filter(Boolean);
  return html(
    "div",
    { class: "maps" },
    html("div", { class: "tools" }, html("label", {}, "Colour by ", colour), html("label", {}, "Pick out ", target)),
    html("div", { class: "figures" }, figures),
    legend,
    sampled.length > 0 && html("p", { class: "note" }, sampled.join(" ")),
  );
}

const mapCells = contents.map && (await Table.unpack("cells", contents.map.cells));
const cellMaps = (picked) => mapCells && mapView(contents.map, mapCells, picked);
