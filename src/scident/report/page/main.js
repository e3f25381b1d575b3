// Putting the page together. The address alone says what is shown, so Back, Forward and bookmarks work.

const input = document.getElementById("search");
const report = document.getElementById("report");
const panel = document.getElementById("lookup");

function show() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const text = asked.get("find") ?? "";
  if (input.value !== text) input.value = text;
  panel.replaceChildren(...(text.trim() ? lookup(text, asked.get("as")) : []));
  panel.hidden = !text.trim();
  report.hidden = !panel.hidden;
}

function go(hash, state) {
  history[state?.typed && history.state?.typed ? "replaceState" : "pushState"](state, "", hash);
  show();
  scrollTo(0, 0);
}

function printing(isPrinting) {
  for (const table of document.querySelectorAll(".table")) table.dispatchEvent(new CustomEvent("printing", { detail: isPrinting }));
  for (const details of document.querySelectorAll("details")) details.open = isPrinting;
}

for (const place of document.querySelectorAll("[data-table]")) {
  const table = tables[place.dataset.table];
  if (table) place.append(tableView(table, table.all()));
}
// Each name in a finding or a caution leads to its look-up.
for (const line of report.querySelectorAll("#findings dd, .caution")) {
  const words = line.lastChild.textContent.split(/([\s,;:()↑↓]+|\.(?=\s|$))/);
  line.lastChild.replaceWith(...words.map((word) => (spellings.has(word) ? html("a", { href: address({ find: word }) }, word) : word)));
}
report.querySelectorAll("figure").forEach(addDownload);
document.getElementById("maps")?.append(cellMaps());
for (const section of report.querySelectorAll("nav ~ section")) {
  report.querySelector("nav").append(html("a", { href: `#${section.id}` }, section.querySelector("h2").textContent));
}
const notice = document.getElementById("left-out");
notice.textContent = Object.values(tables).map(leftOut).filter(Boolean).join(" ");
notice.hidden = !notice.textContent;

// One search is one step of the history, however many letters it has.
input.addEventListener("input", () => go(address({ find: input.value }), { typed: true }));
input.addEventListener("change", () => history.replaceState(null, ""));
document.addEventListener("click", (event) => {
  const anchor = event.target.closest('a[href^="#find="]');
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(anchor.hash, null);
});
addEventListener("popstate", show);
addEventListener("beforeprint", () => printing(true));
addEventListener("afterprint", () => printing(false));

document.getElementById("needs-script").remove();
input.disabled = false;
show();
if (panel.hidden) document.getElementById(location.hash.slice(1))?.scrollIntoView();
