// Making elements. Text is always added as text, so a name in the data can never become markup.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const address = (parts) => `#${new URLSearchParams(parts)}`;

const link = (kind, name, text = name) => html("a", { href: address({ find: name, as: kind }) }, text);

const integer = (n) => n.toLocaleString("en");

const counted = (n, noun) => `${integer(n)} ${noun}${n === 1 ? "" : "s"}`;
