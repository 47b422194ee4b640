// Strings become text nodes here, so nothing that a user or a model wrote is ever parsed as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Changes only the nodes that differ, which keeps the reader's selection and scroll positions.
export function reconcile(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) reconcile(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}
