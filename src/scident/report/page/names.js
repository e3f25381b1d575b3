// Finding names. Case, the spaces around a name and the version of a gene's identifier are free. So are the spelling of
// micro, a space before a dose's unit, underscores for spaces, and the order in a pair.

const singles = (name) => name.split(contents.pairSeparator).map((part) => part.trim());

function folded(text) {
  const plain = text.trim().toLowerCase().replace(/[µμ]/g, "u").replace(/\s*@\s*([\d.]*)\s*/g, "@$1").replaceAll("_", " ");
  const parts = singles(plain.replace(/^((?:ens[a-z]*g|fbgn|wbgene)\d+)\.\d+$/, "$1"));
  return (parts.includes("") ? parts : parts.sort()).join(contents.pairSeparator);
}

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
  entries("signature", tables.target_pathways, "gene_set"),
  entries("signature", tables.programme_pathways, "gene_set"),
  entries("group", tables.hits_by_group, "group"),
  entries("group", tables.abundance, "group"),
  entries("protein", tables.proteins, "protein"),
  entries("programme", tables.programmes, "programme"),
  entries("cluster", tables.clusters, "cluster_name"),
  entries("target", tables.guides, "perturbation"),
  entries("target", tables.guides, "perturbation", "guide"),
  entries("gene", tables.measured, "gene", "gene_id"),
  contents.controls.map((spelling) => ({ kind: "target", name: contents.controls[0], spelling, key: folded(spelling) })),
].flat();

// A name that is a number or a plain word cannot be told from the sentence around it.
const spellings = new Set(names.map(({ spelling }) => spelling).filter((name) => !/^([\d.]+|[A-Z]?[a-z]*)$/.test(name)));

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

// The names that are the text, and the others that hold it: first those that start with it. Last come those with a word that
// the text starts with, as “CD14 Mono” for “monocytes”.
function search(text) {
  const wanted = folded(text);
  const holding = names.filter(({ key }) => key.includes(wanted));
  const exact = exactly(text);
  const starting = holding.filter(({ key }) => key.startsWith(wanted));
  const shorter = names.filter(({ kind, key }) => kind !== "gene" && key.split(" ").some((word) => word.length > 3 && wanted.startsWith(word)));
  const others = distinct([...exact, ...starting, ...holding, ...(holding.length ? [] : shorter)]).slice(exact.length);
  return { exact, others };
}
