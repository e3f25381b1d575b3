// Reading the tables that _packing.py packed.

async function inflated(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
}

class Table {
  static async unpack(name, { values, codes, ...layout }) {
    const table = Object.assign(new Table(), layout, { name, codes: {} });
    table.values = await (await inflated(values)).json();
    const planes = new Uint8Array(await (await inflated(codes)).arrayBuffer());
    let place = 0;
    for (const [column, distinct] of Object.entries(table.values)) {
      const width = 1 + (distinct.length > 2 ** 8) + (distinct.length > 2 ** 16);
      const found = new [Uint8Array, Uint16Array, Uint32Array][width - 1](table.n_rows);
      for (let plane = 0; plane < width; plane++) {
        for (let row = 0; row < found.length; row++) found[row] |= planes[place++] << (8 * plane);
      }
      table.codes[column] = found;
    }
    table.columns = table.columns.filter((column) => column.name in table.codes);
    return table;
  }

  get(column, row) {
    return this.values[column]?.[this.codes[column][row]] ?? null;
  }

  all() {
    return Array.from({ length: this.n_rows }, (_, row) => row);
  }

  where(column, value) {
    const code = this.values[column].indexOf(value);
    const codes = this.codes[column];
    const rows = [];
    for (let row = codes.indexOf(code); row >= 0; row = codes.indexOf(code, row + 1)) rows.push(row);
    return rows;
  }

  // Codes are in the order of their values. What is missing goes last.
  sorted(rows, column, sign = 1) {
    const codes = this.codes[column];
    return [...rows].sort((a, b) => !codes[a] - !codes[b] || sign * (codes[a] - codes[b]));
  }
}

const contents = JSON.parse(document.getElementById("data").textContent);
document.getElementById("data").remove();
const tables = {};
for (const [name, packed] of Object.entries(contents.tables)) tables[name] = await Table.unpack(name, packed);
delete contents.tables;
