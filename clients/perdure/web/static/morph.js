// Changes a part in place, so that a reader's selection and scroll position outlast text that streams in.

export function morph(element, html) {
  const template = Object.assign(document.createElement("template"), { innerHTML: html });
  morphChildren(element, template.content);
}

function morphChildren(parent, model) {
  const [nodes, wanted] = [[...parent.childNodes], [...model.childNodes]];
  wanted.forEach((fresh, index) => {
    const node = nodes[index];
    if (!node) parent.append(fresh);
    else if (node.nodeName !== fresh.nodeName) node.replaceWith(fresh);
    else if (node instanceof CharacterData) morphText(node, fresh.data);
    else morphAttributes(node, fresh), morphChildren(node, fresh);
  });
  nodes.slice(wanted.length).forEach((node) => node.remove());
}

function morphText(node, text) {
  let same = 0;
  while (same < text.length && node.data[same] === text[same]) same++;
  node.replaceData(same, node.length - same, text.slice(same));
}

// What the reader has opened stays open.
function morphAttributes(node, fresh) {
  for (const name of node.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
}
