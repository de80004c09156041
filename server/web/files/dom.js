// Builds elements. A string only ever becomes a text node, so no name or label can turn into markup.

const nodes = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// h("a.link", {href}, "text"). Children may be nested in arrays; false, null and "" are left out.
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const { style = {}, ...rest } = properties ?? {};
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  Object.assign(element, rest).append(...nodes(children));
  return element;
}

// Makes the children of `parent` look like these. What can stay does, so focus and selection survive a refresh.
export function patch(parent, ...children) {
  const wanted = [...h("div", null, children).childNodes];
  wanted.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old instanceof Element) patchElement(old, fresh);
    else if (old.data !== fresh.data) old.data = fresh.data;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patchElement(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText; // The page's policy forbids setting the attribute.
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name of ["onclick", "onchange", "checked"]) if (name in fresh) old[name] = fresh[name];
  patch(old, [...fresh.childNodes]);
}

export const card = (title, tools, ...content) =>
  h("section.card", null, h("div.heading", null, h("h2", null, title), tools), content);

// `columns` are selectors with titles, such as ["th.number", "Loss"].
export const table = (columns, rows) =>
  h("div.scroll", null,
    h("table", null,
      h("thead", null, h("tr", null, columns.map(([selector, title]) => h(selector, null, title)))),
      h("tbody", null, rows)));

// A row of buttons, of which the one for `chosen` is pressed. `options` are pairs of a value and its title.
export const switcher = (options, chosen, choose, selector = "div.switcher") =>
  h(selector, null,
    options.map(([value, title]) =>
      h("button", { ariaPressed: String(value === chosen), onclick: () => choose(value) }, title)));

export const swatch = (colour) => h("i.swatch", { style: { background: colour } });

// `parts` have a `share` of the whole, and may have a `colour` and a `title`.
export const bar = (parts) =>
  h("div.bar", null,
    parts.map(({ share, colour = "", title = "" }) =>
      h("i", { title, style: { width: `${100 * share}%`, background: colour } })));

// Hands `blob` to the browser as a download.
export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
