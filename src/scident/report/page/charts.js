// The figures of a look-up, drawn as SVG that stands by itself.

const WIDTH = 400;
const COLOURS = { ...contents.colours, ink: "black" };
const CHART_ROWS = 20;
const NAMED_GENES = 10;

function short(name) {
  const letters = [...name.replace(/\p{C}/gu, " ")];
  return letters.length > 18 ? `${letters.slice(0, 10).join("")}…${letters.slice(-7).join("")}` : letters.join("");
}

// A scale from the values, and 0, to pixels, with round ticks.
function scale(values, from, to) {
  const low = values.reduce((a, b) => Math.min(a, b), 0);
  const high = values.reduce((a, b) => Math.max(a, b), low + 0.1 > 0 ? low + 0.1 : 0);
  const margin = 0.04 * (high - low);
  const place = (value) => +(from + ((to - from) * (value - low + margin)) / (high - low + 2 * margin)).toFixed(1);
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 5);
  place.ticks = [];
  for (let i = Math.ceil(low / step); i * step <= high; i++) place.ticks.push(+(i * step).toPrecision(6));
  return place;
}

const line = (x1, y1, x2, y2, stroke = COLOURS.ink, width = 1) =>
  svg("line", { x1, y1, x2, y2, stroke, "stroke-width": width });

const label = (x, y, text, anchor = "middle", more = {}) => svg("text", { x, y, "text-anchor": anchor, ...more }, text);

function bottomAxis(x, left, right, y, title) {
  const ticks = x.ticks.flatMap((tick) => [line(x(tick), y, x(tick), y + 4), label(x(tick), y + 18, String(tick))]);
  return [line(left, y, right, y), ...ticks, label((left + right) / 2, y + 36, title)];
}

function leftAxis(y, x, top, bottom, title) {
  const ticks = y.ticks.flatMap((tick) => [line(x - 4, y(tick), x, y(tick)), label(x - 7, y(tick) + 4, String(tick), "end")]);
  return [line(x, top, x, bottom), ...ticks, label(0, 0, title, "middle", { transform: `translate(14 ${(top + bottom) / 2}) rotate(-90)` })];
}

function chart(title, caption, height, parts) {
  const attributes = { viewBox: `0 0 ${WIDTH} ${height}`, width: WIDTH, height, "font-family": "Arial, sans-serif", "font-size": 13 };
  const source = new XMLSerializer().serializeToString(svg("svg", attributes, label(WIDTH / 2, 16, title, "middle", { "font-weight": "bold" }), parts));
  const image = html("img", { alt: title, src: `data:image/svg+xml,${encodeURIComponent(source)}` });
  return addDownload(html("figure", {}, image, html("figcaption", {}, caption)));
}

// A row for each of the first estimates: { name, value, low, high, found, note }.
function forest(title, axis, caption, estimates) {
  const known = estimates.filter(({ value }) => value !== null);
  const rows = known.slice(0, CHART_ROWS);
  if (!rows.length) return null;
  const left = 16 + 8.5 * Math.max(...rows.map(({ name }) => short(name).length));
  const right = WIDTH - 14 - 7 * Math.max(...rows.map(({ note }) => note?.length ?? 0));
  const bottom = 32 + 18 * rows.length;
  const x = scale(rows.flatMap(({ value, low, high }) => [value, low ?? value, high ?? value]), left, right);
  const marks = rows.flatMap(({ name, value, low, high, found, note }, i) => {
    const y = 38 + 18 * i;
    const colour = COLOURS[found ? (value > 0 ? "up" : "down") : "none"];
    return [
      label(left - 6, y + 4, short(name), "end"),
      line(x(low ?? value), y, x(high ?? value), y, colour, 1.5),
      svg("circle", { cx: x(value), cy: y, r: 3.5, fill: colour }),
      ...(note ? [label(WIDTH - 4, y + 4, note, "end")] : []),
    ];
  });
  const some = rows.length < known.length ? ` These are the first ${rows.length} of ${integer(known.length)}.` : "";
  return chart(title, caption + some, bottom + 44, [
    line(x(0), 26, x(0), bottom, COLOURS.none),
    ...marks,
    ...bottomAxis(x, left, right, bottom, axis),
  ]);
}

// Whether two lines, each [x1, y1, x2, y2], cross.
function cross(a, b) {
  const side = ([x1, y1, x2, y2], x, y) => (x2 - x1) * (y - y1) - (y2 - y1) * (x - x1);
  const parts = (one, other) => side(one, other[0], other[1]) * side(one, other[2], other[3]) < 0;
  return parts(a, b) && parts(b, a);
}

// Names beside their points, { name, x, y }. No name hides another, and no line crosses one. A name with no such place is left out.
// Where it can, a name also keeps clear of the other dots.
function nameTags(points, dots, [left, top, right, bottom]) {
  const boxes = points.map(({ x, y }) => [x - 2, y - 2, x + 2, y + 2]);
  const lines = [];
  const isFree = ({ box: a, leader }) =>
    a[0] >= left && a[1] >= top && a[2] <= right && a[3] <= bottom &&
    boxes.every((b) => a[2] < b[0] || b[2] < a[0] || a[3] < b[1] || b[3] < a[1]) &&
    lines.every((other) => !cross(leader, other) && !cross(a, other));
  return points.flatMap(({ name, x, y }) => {
    const width = 7.8 * [...name].length;
    const places = [0, -13, 13, -26, 26, 39].flatMap((down) =>
      [1, -1].map((side) => {
        const end = x + side * (down ? 14 : 6);
        const from = side > 0 ? end : end - width;
        return { side, end, box: [from, y + down - 6, from + width, y + down + 6], leader: [x, y, end, y + down] };
      }),
    );
    const isClear = ({ box: a }) => dots.every((dot) => dot.x < a[0] - 2 || dot.x > a[2] + 2 || dot.y < a[1] - 2 || dot.y > a[3] + 2);
    const place = places.filter(isFree).find(isClear) ?? places.find(isFree);
    if (!place) return [];
    boxes.push(place.box);
    lines.push(place.leader, place.box);
    return [line(...place.leader, COLOURS.none, 0.6), label(place.end + place.side, place.box[3] - 2, name, place.side > 0 ? "start" : "end", { "font-size": 12 })];
  });
}

// A point for each gene, the most significant first: { name, value, qvalue, found }.
function volcano(title, caption, genes) {
  if (!genes.length) return null;
  const [left, right, top, bottom] = [58, WIDTH - 20, 62, 290];
  const evidence = ({ qvalue }) => -Math.log10(qvalue ?? 1);
  const x = scale(genes.map(({ value }) => value), left, right);
  const y = scale([2, ...genes.map(evidence)], bottom, top);
  const sides = [["none", "not significant", 250], ["down", "fell", 170], ["up", "rose", 80]];
  const points = sides.flatMap(([side, meaning, place]) => {
    const own = genes.filter(({ found, value }) => side === (found ? (value > 0 ? "up" : "down") : "none"));
    const dots = new Set([`M${place} 32h.01`, ...own.map((gene) => `M${x(gene.value)} ${y(evidence(gene))}h.01`)]);
    return [svg("path", { d: [...dots].join(""), stroke: COLOURS[side], "stroke-width": 5, "stroke-linecap": "round" }), label(place + 8, 36, meaning, "start")];
  });
  const changed = genes.filter(({ found }) => found).map((gene) => ({ name: short(gene.name), x: x(gene.value), y: y(evidence(gene)) }));
  return chart(title, caption, bottom + 44, [
    ...leftAxis(y, left, top, bottom, "−log10 q-value"),
    ...bottomAxis(x, left, right, bottom, "log2 fold change"),
    ...points,
    ...nameTags(changed.slice(0, NAMED_GENES), changed, [left, top - 18, WIDTH, bottom]),
  ]);
}

// Genes by their distance from a target, the most significant first: { name, place, value, low, high, found }.
function locus(title, caption, all) {
  const genes = all.filter(({ value, low, high, found }) => value !== null && (found || high - low < 4));
  if (!genes.length) return null;
  const [left, right, top, bottom] = [58, WIDTH - 20, 90, 250];
  const reach = Math.max(10, ...genes.map(({ place }) => Math.abs(place)));
  const x = scale([-reach, reach], left, right);
  const y = scale(genes.flatMap(({ low, high }) => [low, high]), bottom, top);
  const named = [];
  for (const gene of genes) if (named.every(({ place }) => Math.abs(x(place) - x(gene.place)) > 13)) named.push(gene);
  return chart(title, caption, bottom + 44, [
    ...leftAxis(y, left, top, bottom, "log2 fold change"),
    ...bottomAxis(x, left, right, bottom, "kb from the target"),
    line(left, y(0), right, y(0), COLOURS.none),
    line(x(0), top, x(0), bottom, COLOURS.none),
    ...named.map(({ name, place }) => label(0, 4, [...name].slice(0, 8).join(""), "start", { transform: `translate(${x(place)} ${top - 4}) rotate(-90)` })),
    ...genes.flatMap(({ place, value, low, high, found }) => {
      const colour = COLOURS[found ? (value > 0 ? "up" : "down") : "none"];
      return [line(x(place), y(low), x(place), y(high), colour, 1.5), svg("circle", { cx: x(place), cy: y(value), r: 3.5, fill: colour })];
    }),
  ]);
}

// Points from left to right, { place, value, low, high, fitted }, on a scale that starts at the first of them.
// A mark, { place, value, name }, is joined to the axis below it. The line of no change is at the height of unchanged.
function curve(title, caption, [across, up], all, { spaced = (place) => place, unchanged = 0, mark = null } = {}) {
  const points = all.filter(({ value }) => value !== null).sort((a, b) => a.place - b.place);
  if (!points.length) return null;
  const [left, right, top, bottom] = [58, WIDTH - 20, 28, 220];
  const distance = (place) => spaced(place) - spaced(points[0].place);
  const along = scale(points.map(({ place }) => distance(place)), left, right);
  const x = (place) => along(distance(place));
  x.ticks = [];
  for (const { place } of points) if (!x.ticks.length || x(place) - x(x.ticks.at(-1)) > 42) x.ticks.push(place);
  const y = scale(points.flatMap(({ low, high, fitted }) => [low, high, fitted ?? 0, unchanged]), bottom, top);
  const joined = points.filter(({ fitted }) => fitted !== null).map(({ place, fitted }) => `${x(place)},${y(fitted)}`);
  return chart(title, caption, bottom + 44, [
    ...leftAxis(y, left, top, bottom, up),
    ...bottomAxis(x, left, right, bottom, across),
    line(left, y(unchanged), right, y(unchanged), COLOURS.none),
    ...(mark ? [line(x(mark.place), y(mark.value), x(mark.place), bottom, COLOURS.down, 1.5), label(x(mark.place) + 4, y(mark.value) + 18, mark.name, "start", { fill: COLOURS.down })] : []),
    svg("polyline", { points: joined.join(" "), fill: "none", stroke: COLOURS.up, "stroke-width": 1.5 }),
    ...points.flatMap(({ place, value, low, high }) => [
      line(x(place), y(low), x(place), y(high)),
      svg("circle", { cx: x(place), cy: y(value), r: 3.5 }),
    ]),
  ]);
}
