// A table with its charts, each row's command, and the grids of needles and tasks.

const MOST_ROWS = 50, MOST_GRIDS = 6;
const collator = new Intl.Collator("en", { numeric: true });
const models = new Map(data.models);
const modelLink = name => (models.has(name) ? html("a", { href: addressOf({ view: "model", model: name, filter: "" }) }, name) : name);

for (const table of data.tables) {
  table.rows.forEach((row, place) => {
    const { model, conditions = {} } = data.records[row.records[0]] ?? {};
    const filled = table.columns.filter((_, at) => row.texts[at] !== "–").map(({ name }) => name);
    const words = [table.title, ...row.texts, ...filled, conditions.changes].join(" ").toLowerCase();
    Object.assign(row, { place, words, conditions: { ...conditions, model } });
  });
  table.named = table.columns.findIndex(({ name }) => name === "Model" || name === "A");
}

function sorted(table, rows) {
  const chosen = state().get(`sort.${table.id}`) ?? "";
  const sign = chosen.startsWith("-") ? -1 : 1, at = table.columns.findIndex(({ name }) => name === chosen.replace(/^-/, ""));
  if (at < 0) return rows;
  return [...rows].sort((one, other) => {
    const [a, b] = [one.values[at], other.values[at]];
    if ((a === null) !== (b === null)) return a === null ? 1 : -1; // Cells without a number come last either way.
    return sign * (a === null ? collator.compare(one.texts[at], other.texts[at]) : a - b);
  });
}

function heading(table, { name, isNumber }) {
  const key = `sort.${table.id}`, chosen = state().get(key);
  const order = chosen === name ? "ascending" : chosen === `-${name}` ? "descending" : null;
  const sort = () => go({ [key]: chosen === name ? `-${name}` : name });
  return html("th", { scope: "col", class: isNumber ? "number" : null, "aria-sort": order }, button(`${key}.${name}`, sort, name));
}

/** What tells a row from the others in view. */
function labelsOf(rows) {
  const [{ conditions }] = rows;
  const differing = Object.keys(conditions).filter(name => rows.some(row => row.conditions[name] !== conditions[name]));
  return row => (differing.length ? differing : ["model", "changes"]).map(name => row.conditions[name]).join(", ");
}

function command(record, id) {
  const code = html("code", {}, record.command.split(/(?<= )(--[a-z-]+)/).map((part, at) => (at % 2 ? html("span", {}, part) : part)));
  async function copy({ target }) {
    getSelection().selectAllChildren(code);
    // Browsers keep the clipboard from pages on plain HTTP. The text is then selected, ready for the keys.
    const isCopied = await navigator.clipboard?.writeText(record.command).then(() => true, () => false);
    document.getElementById("status").textContent = target.textContent = isCopied ? "Copied" : "Selected: press Ctrl+C";
  }
  return html("div", { class: "command" }, code, button(`copy.${id}`, copy, "Copy", { class: "boxed" }),
    html("p", {}, record.caveat && html("strong", {}, record.caveat, " "), `Run on ${record.ran} Record ${record.key}.`));
}

function body(table, row) {
  const id = `${table.id}.${row.records.map(number => data.records[number].key).join(".")}.${row.texts[table.named]}`;
  const isOpen = state().get("open") === id, toggle = () => go({ open: isOpen ? "" : id });
  const cells = table.columns.map(({ name, isNumber, isLength }, at) => {
    const text = row.texts[at], gain = row.gains?.[at], isWords = row.values[at] === null;
    if (at === table.named) return html("th", { scope: "row" }, modelLink(text));
    const kinds = { number: isNumber, length: isLength, words: isWords, long: text.length > 18, empty: ["", "–"].includes(text), better: gain > 0, worse: gain < 0 };
    const title = gain ? `${gain > 0 ? "Better" : "Worse"} than the unchanged model` : null;
    // A method's settings have no spaces, so a line may break after their commas. A number may break before its margin.
    const parts = isWords ? text.split(/(?<=[:,])/).map(part => [part, html("wbr")]) : text.replace("± ", "±\u00a0");
    return html("td", { class: Object.keys(kinds).filter(kind => kinds[kind]).join(" "), "data-column": name, title }, parts);
  });
  const opener = row.records.length > 0 && button(`open.${id}`, toggle, "Command", { "aria-expanded": isOpen, class: "opener" });
  const details = () => html("td", { colspan: cells.length + 1 }, row.records.map(number => command(data.records[number], id)));
  return html("tbody", {}, html("tr", {}, html("td", { class: "actions" }, opener), cells), isOpen && html("tr", { class: "details" }, details()));
}

function replies(grid, place, [points, trials, failures, loss, some], isControl) {
  const summary = `${place}: ${points} points. ${trials - failures} of ${trials} replies are right.`;
  const notes = [
    loss && `The right answer's loss is ${loss} nats.`,
    isControl && "These prompts have no needle, so a right reply would be a guess.",
    failures > 0 && grid.isPrivate && "The replies may quote a private text, and are not published.",
    some.length > 0 && some.length < failures && `The first ${some.length} that fell short:`,
  ];
  const items = some.map(([number, wanted, reply, outcome]) =>
    html("li", { value: number }, "Wanted ", html("q", {}, wanted), ", got ", html("q", {}, reply), ` (${outcome})`));
  return html("div", { class: "replies" }, html("p", {}, [summary, ...notes].filter(Boolean).join(" ")), html("ol", {}, items));
}

function heatMap(number, label) {
  const { grid, key } = data.records[number];
  let chosen = null;
  const rows = grid.rows.map((name, down) => html("tr", {}, html("th", { scope: "row" }, name), grid.cells[down].map((cell, across) => {
    if (!cell) return html("td");
    const id = `${key}.${down}.${across}`, isChosen = state().get("cell") === id, isControl = down === grid.control;
    const place = `${grid.corner === "Depth" && !isControl ? "Depth " : ""}${name} at ${grid.columns[across]} tokens`;
    if (isChosen) chosen = replies(grid, place, cell, isControl);
    const attributes = { "aria-label": `${place}: ${cell[0]} points`, "aria-expanded": isChosen, class: isControl ? null : "heat", style: `--points: ${cell[0]}%` };
    return html("td", {}, button(`cell.${id}`, () => go({ cell: isChosen ? "" : id }), cell[0], attributes));
  })));
  const head = html("tr", {}, [grid.corner, ...grid.columns].map(name => html("th", { scope: "col" }, name)));
  return html("figure", { class: "grid" }, html("figcaption", {}, label),
    html("div", { class: "scroll" }, html("table", {}, html("thead", {}, head), html("tbody", {}, rows))), chosen);
}

function heatMaps(table, rows, labelOf) {
  const withGrid = table.view === "reach" ? rows.filter(row => data.records[row.records[0]].grid) : [];
  const [shown, more] = limited(withGrid, MOST_GRIDS, `grids.${table.id}`, "grids");
  return shown.length > 0 && [
    html("p", {}, "Each cell has the points at one length. Choose one to see the replies that fell short."),
    html("div", { class: "figures" }, shown.map(row => heatMap(row.records[0], labelOf(row)))),
    more,
  ];
}

function section(table, wanted) {
  const rows = sorted(table, wanted), labelOf = labelsOf(rows), [shown, more] = limited(rows, MOST_ROWS, table.id, "rows");
  const head = html("tr", {}, html("td", { class: "actions" }), table.columns.map(column => heading(table, column)));
  const note = table.note && html("p", { class: "note" }, table.note);
  return html("section", { id: table.id }, html("h3", {}, table.title), table.view !== "best" && note,
    html("div", { class: "scroll results" }, html("table", {}, html("thead", {}, head), shown.map(row => body(table, row)))), more,
    table.view === "best" && note,
    html("div", { class: "figures" }, table.charts.map(spec => chart(spec, rows, labelOf))), heatMaps(table, rows, labelOf));
}
