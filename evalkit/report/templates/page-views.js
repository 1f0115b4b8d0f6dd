// One view for each of a visitor's questions, and one for a model.

const MOST_TABLES = 12, TITLE = document.title;
const filter = document.getElementById("filter"), links = [...document.querySelectorAll("nav a")];
const tablesOf = view => data.tables.filter(table => table.view === view);

function matcher() {
  const words = (state().get("filter") ?? "").toLowerCase().split(/\s+/);
  return text => words.every(word => text.includes(word));
}

/** Each table that has rows to show, with those rows. */
function matching(tables, belongs = () => true) {
  const matches = matcher();
  return tables.map(table => [table, table.rows.filter(row => matches(row.words) && belongs(row))]).filter(([, rows]) => rows.length);
}

function matchingRecords(belongs = () => true) {
  const matches = matcher();
  return data.records.filter(record => belongs(record) && matches(`${record.model} ${record.command}`.toLowerCase()));
}

function sections(found) {
  const [shown, more] = limited(found, MOST_TABLES, "tables", "tables");
  return { count: found.reduce((sum, [, rows]) => sum + rows.length, 0), content: [shown.map(pair => section(...pair)), more] };
}

function commands(records) {
  const [shown, more] = limited(records, MOST_ROWS, "commands", "commands");
  const item = (record, place) => html("li", {}, modelLink(record.model), command(record, place));
  return records.length > 0 && html("section", {}, html("h3", {}, "Commands"), html("ul", { class: "commands" }, shown.map(item)), more);
}

function best() {
  const rankings = tablesOf("best");
  const usual = tables => tables.find(table => table.isDefault) ?? tables[0];
  // Until the visitor picks one, a filter may choose it.
  const chosen = rankings.find(({ id }) => id === state().get("ranking")) ?? usual(matching(rankings).map(([table]) => table)) ?? usual(rankings);
  if (!chosen) return { count: 0 };
  const ofText = text => rankings.filter(table => table.text === text).sort((a, b) => a.order - b.order);
  const texts = [...new Set(rankings.map(table => table.text))];
  const lengths = ofText(chosen.text).map(table =>
    button(`length.${table.id}`, () => go({ ranking: table.id }), table.length, { class: "boxed", "aria-pressed": table === chosen }));
  const change = ({ target }) => go({ ranking: usual(ofText(texts[target.selectedIndex])).id });
  const options = texts.map(text => html("option", { selected: text === chosen.text ? "" : null }, text));
  const controls = html("div", { class: "controls" },
    html("div", { role: "group", "aria-labelledby": "lengths" }, html("span", { id: "lengths" }, "Context in tokens"), lengths),
    texts.length > 1 && html("label", {}, "Text", html("select", { id: "text", change }, options)));
  return { ...sections(matching([chosen])), controls: [controls, chosen.answer && html("p", { class: "answer" }, chosen.answer)] };
}

function repeat() {
  const records = matchingRecords(), tables = sections(matching(tablesOf("repeat")));
  const absent = data.notRun.filter(entry => matcher()(entry.toLowerCase()));
  const notRun = absent.length > 0 && html("section", { id: "not-run" }, html("h3", {}, "Not measured"),
    html("p", {}, "These were planned, but could not be run where this page was made. That says nothing of the models."),
    html("ul", {}, absent.map(entry => html("li", {}, entry))));
  return { count: records.length + tables.count + absent.length, content: [commands(records), tables.content, notRun] };
}

function model() {
  const name = state().get("model"), isOwn = record => record.model === name;
  const tables = sections(matching(data.tables, row => row.records.some(number => isOwn(data.records[number]))));
  const facts = (models.get(name) ?? []).map(([property, value]) => html("div", {}, html("dt", {}, property), html("dd", {}, value)));
  return { ...tables, controls: html("dl", {}, facts), content: [tables.content, commands(matchingRecords(isOwn))] };
}

const VIEWS = new Map(Object.entries({
  best: [best, "Bits per byte say how much a text surprises a model: lower is better. The context is the most text that it sees at once."],
  reach: [() => sections(matching(tablesOf("reach"))), "A model may accept a long prompt and still not use it. Its effective length is how far it is shown to keep its ability."],
  cost: [() => sections(matching(tablesOf("cost"))), "A method stretches a model's context or shrinks its memory. These tables set each beside the same model without it."],
  repeat: [repeat, "With evalkit installed, each command gives its row's numbers again. Speed and memory depend on the machine."],
  model: [model, ""],
}));

function nothing(view) {
  if (!state().get("filter")) return html("p", { class: "nothing" }, view === "model" ? "This page has no such model." : "Nothing of this kind has been measured yet.");
  const hasMatches = name => matching(tablesOf(name)).length > 0 || (name === "repeat" && matchingRecords().length > 0);
  const elsewhere = links.filter(({ dataset }) => hasMatches(dataset.view));
  const clear = () => (go({ filter: "" }), filter.focus());
  return html("div", { class: "nothing" },
    html("p", {}, `Nothing here matches “${state().get("filter")}”. `, button("clear", clear, "Clear the filter", { class: "boxed" })),
    elsewhere.length > 0 && html("p", {}, "There are matches under: ", elsewhere.map(link => [html("a", { href: link.hash }, link.textContent), " "])));
}

function render() {
  const asked = state().get("view"), focused = document.activeElement.id;
  const view = VIEWS.has(asked) ? asked : [...VIEWS.keys()].find(name => tablesOf(name).length) ?? "best";
  for (const link of links) {
    link.href = addressOf({ view: link.dataset.view });
    link.ariaCurrent = link.dataset.view === view ? "page" : null;
  }
  const text = state().get("filter") ?? "";
  if (filter.value !== text) filter.value = text;
  const [draw, introduction] = VIEWS.get(view), { count, controls, content } = draw();
  const title = links.find(link => link.ariaCurrent)?.textContent ?? state().get("model");
  document.title = `${title} · ${TITLE}`;
  document.getElementById("status").textContent = text ? `${count.toLocaleString("en")} ${count === 1 ? "match" : "matches"}` : "";
  const heading = html("h2", { class: view === "model" ? null : "unseen", tabindex: -1 }, title);
  const parts = [heading, introduction && html("p", {}, introduction), controls, count ? content : nothing(view)];
  document.querySelector("main").replaceChildren(html("div", {}, parts));
  document.getElementById(focused)?.focus({ preventScroll: true });
}

// Typing is one step for Back, however many keys it takes.
let isTyping = false;
filter.addEventListener("input", () => {
  go({ filter: filter.value }, isTyping);
  isTyping = true;
});
filter.addEventListener("blur", () => (isTyping = false));
addEventListener("popstate", () => {
  isTyping = false;
  render();
});
document.querySelector("main").addEventListener("click", ({ target, ctrlKey, metaKey, shiftKey }) => {
  // The link is about to go with its view, so the focus moves to the top of the next.
  if (target.matches("a") && !(ctrlKey || metaKey || shiftKey)) setTimeout(() => (scrollTo(0, 0), document.querySelector("h2").focus({ preventScroll: true })));
});
let drawnWidth = innerWidth;
addEventListener("resize", () => drawnWidth !== (drawnWidth = innerWidth) && render());
render();
