// Builds elements. Strings always become text nodes, so no name or log is ever read as markup.

const SVG = "http://www.w3.org/2000/svg";

/** h("a.button.primary", {href, onclick}, "text", child). The attributes may be left out. */
export const h = (...parts) => create((tag) => document.createElement(tag), ...parts);
export const svg = (...parts) => create((tag) => document.createElementNS(SVG, tag), ...parts);

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isPresent));
  return element;
}

function create(make, selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = make(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (!isPresent(value)) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;
