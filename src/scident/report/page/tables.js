// Showing some rows of a table: a page at a time, with a filter, sorting, a key and a download.

const PAGE_ROWS = matchMedia("(max-width: 60rem)").matches ? 10 : 25;
const PRINTED_ROWS = 200;
const LINKED = ["target", "gene", "protein", "signature", "programme", "cluster", "group"];
const LONG_WORD = /\S{19}/;
const FORMATS = {
  number: (value) => value.toFixed(2).replace("-", "−"),
  share: (value) => `${(100 * value).toFixed(value < 0.1 ? 1 : 0)}%`,
  count: integer,
  size: (value) => String(value),
  p: (value) => (value < 0.001 ? value.toExponential(1) : value.toPrecision(2)),
};

function cellText(table, column, row) {
  const value = table.get(column.name, row);
  if (value === null) return "";
  const format = FORMATS[column.kind] ?? String;
  const ends = (column.interval ?? []).map((name) => table.get(name, row));
  if (ends.every((end) => end === null)) return format(value);
  return `${format(value)} (${ends.map((end) => (end === null ? "?" : format(end))).join("\u00a0to\u00a0")})`;
}

function cellContent(table, column, row) {
  const text = cellText(table, column, row);
  if (!text) return null;
  if (column.kind === "term") return html("span", { "data-term": text, title: meaning(text) }, text);
  const shown = column.kind === "programme" && table.name !== "programmes" ? withCaution(text) : text;
  return LINKED.includes(column.kind) && isKnown(column.kind, text) ? link(column.kind, text, shown) : shown;
}

function cell(table, column, row) {
  const content = cellContent(table, column, row);
  const long = !(column.kind in FORMATS) && LONG_WORD.test(table.get(column.name, row) ?? "");
  const compact = !["text", "term"].includes(column.kind);
  return html("td", { "data-label": column.label, class: long ? "long" : compact ? "compact" : null }, content);
}

const withCaution = (programme) => (contents.cautions[programme] ? `${programme} (${contents.cautions[programme]})` : programme);

const meaning = (term) => (Object.hasOwn(contents.terms, term) ? contents.terms[term] : null);

function key(table, columns, rows) {
  const entries = columns.flatMap((column) => {
    const terms = column.kind === "term" ? [...new Set(rows.map((row) => table.get(column.name, row)))] : [];
    return [[column.label, column.key], ...terms.filter(meaning).map((term) => [`“${term}”`, meaning(term)])];
  });
  const pairs = entries.flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]);
  return html("details", { class: "key" }, html("summary", {}, "Key"), html("dl", { class: "pairs" }, pairs));
}

// The rows with a name that is the text or, if there is none, that starts with it or holds it. Failing those, the text is several
// names, which filter in turn. The first is the longest run of words that is one, as in “CD14 Mono up”.
function matching(table, columns, rows, text) {
  const words = columns.filter((column) => !(column.kind in FORMATS));
  const having = (test) => {
    const marks = words.map(({ name }) => table.values[name].map((value) => value !== null && test(folded(value))));
    return rows.filter((row) => words.some(({ name }, i) => marks[i][table.codes[name][row]]));
  };
  const wanted = folded(text);
  if (!wanted) return rows;
  for (const test of [(value) => value === wanted, (value) => value.startsWith(wanted), (value) => wanted.length > 2 && value.includes(wanted)]) {
    const found = having(test);
    if (found.length) return found;
  }
  const parts = text.trim().split(text.includes(",") ? "," : /\s+/);
  if (parts.length < 2) return [];
  let n = parts.length - 1;
  const first = () => parts.slice(0, n).join(" ");
  while (n > 1 && !having((value) => value === folded(first())).length) n--;
  return matching(table, columns, matching(table, columns, rows, first()), parts.slice(n).join(text.includes(",") ? "," : " "));
}

// A gene with few counts can have any fold change, so the significant changes come first.
function inOrder(table, rows, column, sign) {
  const sorted = table.sorted(rows, column, sign);
  if (!sortsSureFirst(table, column)) return sorted;
  const isSure = (row) => table.get("result", row) === (sign > 0 ? "down" : "up");
  return [...sorted.filter(isSure), ...sorted.filter((row) => !isSure(row))];
}

const sortsSureFirst = (table, column) => column === "log2_fold_change" && "result" in table.codes;

// Each table's filter, order and page, by its subject, so that they are still there after Back.
const tableStates = new Map();

function leftOut(table) {
  if (!table.n_left_out) return null;
  const where = table.file ? `${table.file} has every significant row.` : "";
  if (!table.n_found_left_out) {
    return `To stay small, this page holds all ${integer(table.n_found)} significant rows of “${table.title}”, and none of the other ${integer(table.n_left_out)}. ${where}`;
  }
  return `To stay small, this page holds only ${integer(table.n_rows)} of the ${integer(table.n_found)} significant rows of “${table.title}”: each target’s best. ${where}`;
}

function tableView(table, rows, { without = null, subject = "" } = {}) {
  const columns = table.columns.filter(
    ({ name, detail }) => name !== without && !detail && rows.some((row) => table.codes[name][row]),
  );
  const place = JSON.stringify([table.name, without, subject]);
  if (!tableStates.has(place)) tableStates.set(place, { text: "", column: null, sign: 1, start: 0, size: PAGE_ROWS });
  const state = tableStates.get(place);
  let shown = rows;

  const body = html("tbody");
  const status = html("span", { "aria-live": "polite" });
  const turn = (pages) => draw({ start: state.start + pages * state.size });
  const previous = html("button", { onclick: () => turn(-1) }, "Previous");
  const next = html("button", { onclick: () => turn(1) }, "Next");
  const headers = columns.map((column) => {
    const onclick = () => choose({ column, sign: state.column === column ? -state.sign : 1, start: 0 });
    return html("th", { scope: "col", title: column.key }, html("button", { onclick }, column.label));
  });

  function choose(change) {
    Object.assign(state, change);
    shown = matching(table, columns, rows, state.text);
    if (state.column) shown = inOrder(table, shown, state.column.name, state.sign);
    const order = state.sign > 0 ? "ascending" : "descending";
    headers.forEach((header, i) => header.setAttribute("aria-sort", columns[i] === state.column ? order : "none"));
    draw({});
  }

  function draw(change) {
    Object.assign(state, change);
    const page = shown.slice(state.start, state.start + state.size);
    body.replaceChildren(...page.map((row) => html("tr", {}, columns.map((column) => cell(table, column, row)))));
    const range = `Rows ${integer(state.start + 1)} to ${integer(state.start + page.length)} of ${integer(shown.length)}`;
    const amount = page.length < shown.length ? range : counted(shown.length, "row");
    status.textContent = state.text.trim() ? `${amount} with “${state.text.trim()}”` : amount;
    if (sortsSureFirst(table, state.column?.name)) status.append(`, significant ${state.sign > 0 ? "falls" : "rises"} first`);
    if (!shown.length && state.text.trim()) status.append(". ", html("a", { href: address({ find: state.text }) }, "Look it up"));
    previous.disabled = state.start === 0;
    next.disabled = state.start + state.size >= shown.length;
    previous.hidden = next.hidden = page.length === shown.length;
  }

  const filter = html("input", {
    type: "search",
    placeholder: "Filter these rows",
    "aria-label": `Filter ${table.title}`,
    autocomplete: "off",
    value: state.text,
    oninput: (event) => choose({ text: event.target.value, start: 0 }),
  });
  const download = () => saveCsv(table, table.columns.filter((column) => column.name === without || columns.includes(column)), shown, `${subject} ${table.title}`.trim());
  const tools = html(
    "div",
    { class: "tools" },
    rows.length > PAGE_ROWS && filter,
    status,
    previous,
    next,
    html("button", { onclick: download, title: "All pages of these rows, rounded as here" }, "Download CSV"),
    table.file && html("span", { title: "That file is in the folder of results, and has more columns and digits" }, `Also in ${table.file}`),
  );
  choose({});
  return html(
    "div",
    { class: "table", "data-name": table.name, onprinting: ({ detail }) => draw({ start: 0, size: detail ? PRINTED_ROWS : PAGE_ROWS }) },
    html("h3", {}, table.title),
    leftOut(table) && html("p", { class: "note" }, leftOut(table)),
    tools,
    rows.length > 0 && [html("table", {}, html("thead", {}, html("tr", {}, headers)), body), key(table, columns, rows)],
  );
}
