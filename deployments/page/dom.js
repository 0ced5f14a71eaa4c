// Text reaches the page only as text nodes, so a prompt, an answer or a model's name is never read as HTML.

export const ORIGIN_NAMES = { model: "draft model", ngram: "n-gram lookup", mtp: "MTP head", head: "head", target: "target" };

export const byId = (id) => document.getElementById(id);

/** Leaves a node alone if it already says this, or while the reader has selected some of it. */
export function setText(id, text) {
  if (byId(id).textContent !== text && !isSelected(id)) byId(id).textContent = text;
}

export function isSelected(id) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(byId(id), true);
}

export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
