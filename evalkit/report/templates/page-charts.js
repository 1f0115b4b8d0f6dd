// Charts are drawn here, and not embedded as pictures, so that they follow the filter, the screen and its colours.

const MOST_LINES = 14, HEIGHT = 280, EDGE = { left: 46, right: 18, top: 10, bottom: 24 };
const MARKERS = ["M-4,0a4,4 0 1,0 8,0a4,4 0 1,0 -8,0", "M-3.5,-3.5h7v7h-7z", "M0,-5l5,5l-5,5l-5,-5z", "M0,-5l5,9h-10z", "M0,5l5,-9h-10z"];
const compact = new Intl.NumberFormat("en", { notation: "compact" });

const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function look(index) {
  const colour = data.colours[index % data.colours.length].replace("#000000", "currentColor");
  const line = { stroke: colour, fill: "none", "stroke-width": 2, "stroke-dasharray": index < data.colours.length ? null : "6 4" };
  const marker = (x, y, ...tip) => svg("path", { d: MARKERS[index % MARKERS.length], fill: colour, transform: `translate(${x},${y})` }, tip);
  return { colour, line, marker };
}

const extent = values => [Math.min, Math.max].map(pick => values.reduce((a, b) => pick(a, b)));

/** Maps values to pixels after `warp`, with a little room at both ends. */
function scale(values, warp, from, to) {
  const [low, high] = extent(values.map(warp)), room = (high - low) * 0.06 || 0.5;
  const place = value => from + ((warp(value) - low + room) / (high - low + 2 * room)) * (to - from);
  const holds = value => warp(value) >= low - room && warp(value) <= high + room;
  return Object.assign(place, { low, high, holds });
}

function evenTicks(values) {
  const [low, high] = extent(values), rough = (high - low) / 6 || 0.25, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find(times => times * power >= rough);
  return [...Array(9).keys()].map(count => +((Math.floor(low / step) + count) * step).toPrecision(10));
}

/** Those that lie at least `gap` pixels from the one before. */
function spaced(ticks, place, gap) {
  let last = -Infinity;
  return ticks.filter(([value]) => place.holds(value) && Math.abs(place(value) - last) >= gap && (last = place(value), true));
}

function axes(spec, points, width) {
  const [low, stretch, rungs] = spec.compression ?? [];
  const warp = stretch ? value => Math.asinh((value - low) / stretch) : value => value;
  const x = scale(points.map(([at]) => at), Math.log2, EDGE.left, width - EDGE.right);
  const ends = points.flatMap(([, value, margin]) => [value - margin, value + margin]).concat(spec.inView);
  const y = scale(ends, warp, HEIGHT - EDGE.bottom, EDGE.top);
  const isClear = value => spec.inView.every(kept => Math.abs(y(value) - y(kept)) >= 18);
  const ticks = rungs?.filter(y.holds).length > 1 ? rungs : evenTicks(ends);
  const heights = [...spec.inView, ...ticks.filter(isClear)].sort((a, b) => a - b);
  const rounds = [...Array(13).keys()].flatMap(power => [1, 2, 5].map(times => times * 10 ** power)).filter(x.holds);
  const places = spec.ticks ?? (rounds.length > 1 ? rounds : [2 ** x.low, 2 ** x.high]).map(at => [at, compact.format(at)]);
  const marks = [
    spaced(heights.map(value => [value]), y, 18).map(([value]) => [
      svg("line", { x1: EDGE.left, x2: width - EDGE.right, y1: y(value), y2: y(value), class: value ? "rule" : "rule zero" }),
      svg("text", { x: EDGE.left - 6, y: y(value) + 4, "text-anchor": "end" }, String(value)),
    ]),
    spaced(places, x, 36).map(([value, label]) => [
      svg("line", { x1: x(value), x2: x(value), y1: EDGE.top, y2: HEIGHT - EDGE.bottom, class: "rule" }),
      svg("text", { x: x(value), y: HEIGHT - 6, "text-anchor": "middle" }, label),
    ]),
  ];
  return { x, y, marks };
}

/** `rows` are those of the table that are in view. Many single points share one look, and have no legend. */
function chart(spec, rows, labelOf) {
  const all = rows.filter(row => spec.points[row.place].length);
  const isCloud = !spec.ticks && all.length > MOST_LINES;
  const drawn = isCloud ? all : all.slice(0, MOST_LINES);
  if (!drawn.length) return null;
  const width = Math.min(580, document.querySelector("main").clientWidth - 26);
  const { x, y, marks } = axes(spec, drawn.flatMap(row => spec.points[row.place]), width);
  const series = drawn.map((row, index) => {
    const points = spec.points[row.place], { colour, line, marker } = look(isCloud ? 0 : index);
    return svg("g", { class: "series" },
      svg("polyline", { points: points.map(([at, value]) => `${x(at)},${y(value)}`).join(" "), ...line }),
      points.map(([at, value, margin]) => [
        margin > 0 && svg("line", { x1: x(at), x2: x(at), y1: y(value - margin), y2: y(value + margin), stroke: colour, opacity: 0.6 }),
        marker(x(at), y(value), svg("title", {}, `${labelOf(row)}: ${+value.toPrecision(4)}`)),
      ]));
  });
  const legend = isCloud ? [] : drawn.map((row, index) => {
    const { line, marker } = look(index), stroke = spec.ticks && svg("line", { x1: 0, x2: 28, y1: 7, y2: 7, ...line });
    return html("li", {}, svg("svg", { width: 28, height: 14, "aria-hidden": true }, stroke, marker(14, 7)), labelOf(row));
  });
  const label = `${spec.y}, by ${spec.x.toLowerCase()}. The table has the values.`;
  return html("figure", { class: "chart", style: `width: ${width}px` },
    html("figcaption", {}, spec.y, spec.compression && html("small", {}, ` The scale tightens ${spec.inView.length ? "away from zero" : "upwards"}.`)),
    svg("svg", { width, height: HEIGHT, role: "img", "aria-label": label }, marks, series),
    html("div", { class: "axis" }, spec.x),
    html("ul", { class: "legend" }, legend),
    drawn.length < all.length && html("small", {}, `The first ${drawn.length} rows are drawn. Sort or filter to choose others.`));
}
