// Building and updating elements. A string only ever becomes a text node or an attribute's value, never markup.

/** @typedef {Element | string | number | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

const SVG_TAGS = new Set(["svg", "g", "rect", "line", "text", "title"]);

/**
 * @param {string} selector A tag and its classes, such as `span.badge.good`.
 * @param {Attributes} [attributes]
 * @param {...(Child | Child[])} children
 * @returns {Element}
 */
export function make(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) element.setAttribute(name, String(value));
  }
  element.append(...nodes(children));
  return element;
}

/**
 * An element with no attributes.
 * @param {string} selector
 * @param {...(Child | Child[])} children
 */
export function box(selector, ...children) {
  return make(selector, {}, ...children);
}

/**
 * Gives the element with this id these children. It changes only what differs, so that a click, the focus and a
 * selection of text outlive an update.
 * @param {string} id
 * @param {Child[]} children
 */
export function show(id, children) {
  const parent = document.getElementById(id);
  if (parent) reconcile(parent, nodes(children));
}

/** @param {number} value */
export function number(value) {
  return value.toLocaleString("en-US");
}

/** @param {number} count @param {string} noun */
export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} millis */
export function seconds(millis) {
  return `${(millis / 1000).toFixed(millis < 10000 ? 1 : 0)} s`;
}

/** @param {(Child | Child[])[]} children @returns {Node[]} */
function nodes(children) {
  return children.flat().flatMap((child) => {
    if (child === null || child === undefined || child === false) return [];
    return child instanceof Element ? [/** @type {Node} */ (child)] : [document.createTextNode(String(child))];
  });
}

/** @param {Element} parent @param {Node[]} wanted */
function reconcile(parent, wanted) {
  const present = [...parent.childNodes];
  present.slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) {
      parent.append(node);
    } else if (old instanceof Element && node instanceof Element && old.tagName === node.tagName) {
      for (const { name } of [...old.attributes]) {
        if (!node.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      reconcile(old, [...node.childNodes]);
    } else if (!old.isEqualNode(node)) {
      old.replaceWith(node);
    }
  });
}
