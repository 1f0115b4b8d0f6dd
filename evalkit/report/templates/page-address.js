// The address holds all that a visitor has chosen, so a view can be shared and Back undoes a step.

const data = JSON.parse(document.getElementById("data").textContent);
const state = () => new URLSearchParams(location.hash.slice(1));

/** The address with these changes. An empty value takes its name out. */
function addressWith(changes, base = state()) {
  for (const [name, value] of Object.entries(changes)) value ? base.set(name, value) : base.delete(name);
  return `#${base}`;
}

/** Another view keeps the filter, and nothing else. */
const addressOf = changes => addressWith({ filter: state().get("filter"), ...changes }, new URLSearchParams());

function go(changes, replaces = false) {
  history[replaces ? "replaceState" : "pushState"](null, "", addressWith(changes));
  render();
}

/** Strings become text nodes, so no name or reply is ever read as HTML. */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

/** The page is drawn anew after each step. A control's `id` lets it keep the focus. */
const button = (id, click, label, attributes = {}) => html("button", { id, click, type: "button", ...attributes }, label);

/** The first `most` items, and a button for the rest. */
function limited(items, most, id, noun) {
  const name = `all.${id}`;
  if (items.length <= most || state().has(name)) return [items, null];
  const label = `Show all ${items.length.toLocaleString("en")} ${noun}`;
  return [items.slice(0, most), html("p", {}, button(name, () => go({ [name]: "yes" }), label, { class: "boxed" }))];
}
