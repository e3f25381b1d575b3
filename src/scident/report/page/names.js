// Finding names. Case, the spaces around a name and the version of a gene's identifier are free.

const folded = (text) => text.trim().toLowerCase().replace(/^((?:ens[a-z]*g|fbgn|wbgene)\d+)\.\d+$/, "$1");

// Each entry leads from a spelling to the look-up of a kind and a name: a guide leads to its target.
function entries(kind, table, column, spelledIn = column) {
  if (!table?.codes[spelledIn]) return [];
  const pairs = column === spelledIn
    ? table.values[column].map((name) => [name, name])
    : table.all().map((row) => [table.get(column, row), table.get(spelledIn, row)]);
  return pairs.filter((pair) => !pair.includes(null)).map(([name, spelling]) => ({ kind, name, spelling, key: folded(spelling) }));
}

const names = [
  entries("target", tables.targets, "perturbation"),
  entries("target", tables.dose_drugs, "perturbation"),
  entries("target", tables.contrasts, "perturbation"),
  entries("gene", tables.measured, "gene"),
  entries("signature", tables.signatures, "signature"),
  entries("protein", tables.proteins, "protein"),
  entries("programme", tables.programmes, "programme"),
  entries("cluster", tables.clusters, "cluster_name"),
  entries("target", tables.guides, "perturbation"),
  entries("target", tables.guides, "perturbation", "guide"),
  entries("gene", tables.measured, "gene", "gene_id"),
].flat();

const identity = ({ kind, name }) => `${kind} ${name}`;
const known = new Set(names.map(identity));
const isKnown = (kind, name) => known.has(identity({ kind, name }));

function distinct(found) {
  const seen = new Set();
  return found.filter((entry) => !seen.has(identity(entry)) && seen.add(identity(entry)));
}

function exactly(text) {
  const wanted = folded(text);
  return distinct(names.filter(({ key }) => key === wanted));
}

// The names that are the text, and the others that hold it: first those that start with it.
function search(text) {
  const wanted = folded(text);
  const holding = names.filter(({ key }) => key.includes(wanted));
  const exact = exactly(text);
  const starting = holding.filter(({ key }) => key.startsWith(wanted));
  const others = distinct([...exact, ...starting, ...holding]).slice(exact.length);
  return { exact, others };
}
