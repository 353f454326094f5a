// The page is a function of `data`, which Python describes, and of `view`, which the reader chooses.
// Every text of the user's reaches it as a text node or an attribute's value, and Plotly only through `escaped`.

const MOST_TABLE_ROWS = 500, MOST_TRACES = 30, MOST_VIDEOS = 12, POLL_MILLISECONDS = 2000;
const view = history.state ?? {
  axis: "steps", range: null, yRanges: new Map(), logarithmic: false, marks: true, seeds: true,
  filter: "", chosen: new Map(), othersChosen: true, colours: new Map(),
  sorts: new Map(), opened: new Map(), videos: new Map(), scroll: 0,
};
const playing = new Map(); // a newer video waits until these have ended
let data, runsByName, isOffline = false;

// Where the data come from: this file, or the server of `steadyrl watch`.

async function unpacked(id) {
  const packed = document.getElementById(id).textContent;
  const bytes = Uint8Array.from(atob(packed), (c) => c.charCodeAt(0));
  return packed && new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function fetched(path, question) {
  const response = await fetch(path, question && { method: "POST", body: JSON.stringify(question) }).catch(() => null);
  isOffline = !response?.ok;
  if (isOffline) throw new Error(`The server did not give the ${path}.`);
  return response.text();
}

const stored = JSON.parse((await unpacked("data")) || "null");
const source = stored
  ? {
      chart: (key) => stored.charts[key][view.axis],
      video: (run, file) => `data:video/mp4;base64,${stored.videos[run][file]}`,
    }
  : {
      chart: async (key, runs) => JSON.parse(await fetched("chart", { key, runs, axis: view.axis, range: view.range })),
      video: (run, file) => `video?${new URLSearchParams({ run, file })}`,
    };

// Elements are updated in place, so that scrolling, focus, selected text and a playing video last through a refresh.

const TAG = Symbol(); // which no JSON has, so nothing in a run's files can pass for an element
const h = (tag, properties = {}, ...children) => ({ [TAG]: tag, properties, children });

function patch(parent, children) {
  const wanted = children.flat(Infinity).filter((child) => child || child === 0);
  const counts = new Map();
  const keys = wanted.map((child) => {
    const kind = `${child[TAG]} ${child.properties?.key}`;
    return `${kind} ${counts.set(kind, (counts.get(kind) ?? 0) + 1).get(kind)}`;
  });
  const kept = new Map(keys.map((key) => [key, null]));
  for (const node of [...parent.childNodes]) kept.has(node.place) ? kept.set(node.place, node) : node.remove();
  let next = parent.firstChild;
  wanted.forEach((child, at) => {
    const node = kept.get(keys[at]) ?? (child[TAG] ? document.createElement(child[TAG]) : new Text());
    node === next ? (next = node.nextSibling) : parent.insertBefore(node, next);
    node.place = keys[at];
    if (!child[TAG]) return void (node.data === String(child) || (node.data = child));
    if (child.properties.describe) adopt(node);
    else patch(node, child.children);
    for (const name in { ...node.given, ...child.properties }) {
      const value = child.properties[name];
      if (value !== node.given?.[name] || name === "checked") node[name] = value ?? "";
    }
    node.given = child.properties;
  });
}

function render() {
  document.title = data.title;
  assignColours();
  patch(document.getElementById("page"), [header(), sidebar(), h("main", {}, sections())]);
}

function choose(changes) {
  history.replaceState(Object.assign(view, changes), ""); // so that it also lasts through a reload
  render();
}

function chooseAndDraw(changes) {
  choose(changes);
  return drawAll();
}

// Small parts.

const escaped = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const wrapped = (text) => text.slice(0, 400).match(/.{1,70}(\s|$)|.{1,70}/g)?.map(escaped).join("<br>") ?? "";
const theme = new Map();
const themed = (name) =>
  theme.get(name) ?? theme.set(name, getComputedStyle(document.body).getPropertyValue(`--${name}`).trim()).get(name);
const palette = () => themed("series").split(" ");
const colourOf = (name) => palette()[view.colours.get(name)?.index] ?? themed("dim");
const tinted = (name) => `--colour: ${colourOf(name)}`;
const faded = (hex, alpha) => `rgba(${hex.match(/\w\w/g).map((pair) => parseInt(pair, 16))},${alpha})`;
const severityOf = (event) => (["error", "warning"].includes(event.severity) ? event.severity : "note");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const counted = (count, word) => `${shown(count)} ${word}${count === 1 ? "" : "s"}`;
const unique = (values) => [...new Set(values)];
const sum = (values) => values.reduce((a, b) => a + b, 0);
const dim = (...text) => h("p", { className: "dim" }, text);
const section = (title, ...content) => h("section", { key: title, ariaLabel: title }, h("h2", {}, title), content);
const runLabel = (run) => h("span", { className: "name" }, h("span", { className: "swatch", style: tinted(run.name) }), run.name);
const runCell = (run) => ({ value: run.name, node: runLabel(run) });
const statusCell = (status) => ({ value: status, node: h("span", { className: status }, status) });

function shown(value) {
  if (typeof value !== "number") return value ?? "–";
  const isWhole = Number.isInteger(value) || Math.abs(value) >= 1000;
  return isWhole ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(4)));
}

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  return seconds < 100 ? `${shown(+seconds.toFixed(2))} s` : minutes < 100 ? `${minutes} min` : `${(minutes / 60).toFixed(1)} h`;
}

function folded(key, summary, content, isOpenAtFirst = false) {
  const open = view.opened.get(key) ?? isOpenAtFirst;
  const ontoggle = ({ target }) => target.open !== open && choose(void view.opened.set(key, target.open));
  return h("details", { key, open, ontoggle }, h("summary", {}, summary), open && content());
}

// A cell is a value, or {value, node} where it is shown as more than that.
function table(key, headings, rows) {
  const valueOf = (cell) => (cell?.node ? cell.value : cell) ?? null;
  const kinds = headings.map((_, at) => (rows.some((row) => typeof valueOf(row[at]) === "number") ? "number" : ""));
  const [by, sign] = view.sorts.get(key) ?? [];
  const column = headings.indexOf(by);
  const compareTexts = new Intl.Collator("en", { numeric: true }).compare;
  if (column >= 0) {
    rows.sort((first, second) => {
      const [a, b] = [valueOf(first[column]), valueOf(second[column])];
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * (Number.isNaN(a - b) ? compareTexts(a, b) : a - b);
    });
  }
  const heads = headings.map((heading, at) => {
    const onclick = () => choose(void view.sorts.set(key, [heading, at === column ? -sign : 1]));
    const ariaSort = at !== column ? "none" : sign > 0 ? "ascending" : "descending";
    return h("th", { className: kinds[at], ariaSort }, h("button", { onclick }, heading));
  });
  const cell = (it, at) => h("td", { className: kinds[at] }, it?.node ?? shown(it));
  const body = rows.slice(0, MOST_TABLE_ROWS).map((row) => h("tr", {}, row.map(cell)));
  return [
    h("div", { key, className: "table" }, h("table", {}, h("thead", {}, h("tr", {}, heads)), h("tbody", {}, body))),
    rows.length > MOST_TABLE_ROWS && dim(`The first ${MOST_TABLE_ROWS} of ${shown(rows.length)}, as sorted.`),
  ];
}

// Which runs are shown, and in which colours.

const isChosen = (it) => view.chosen.get(it.name) ?? view.othersChosen;
const matches = (it) => view.filter.toLowerCase().split(/\s+/).every((word) => `${it.name} ${it.about} ${it.status}`.toLowerCase().includes(word));
const isShown = (it) => matches(it) && isChosen(it);
const membersOf = (group) => group.runs.map((name) => runsByName.get(name));
const only = (chosen) => chooseAndDraw({ chosen: new Map(chosen.map((it) => [it.name, true])), othersChosen: false });

// A group keeps its colour as others come and go, and a new one takes the colour that is used least.
function assignColours() {
  const uses = palette().map(() => 0), inherited = new Map();
  for (const group of data.groups.toSorted((a, b) => b.runs.length - a.runs.length)) {
    const free = group.runs.map((name) => view.colours.get(name)).find((it) => it && ![...inherited.values()].includes(it));
    if (free) inherited.set(group, free), uses[free.index]++;
  }
  view.colours = new Map();
  for (const group of data.groups) {
    const colour = inherited.get(group) ?? { index: uses.indexOf(Math.min(...uses)) };
    if (!inherited.has(group)) uses[colour.index]++;
    for (const name of group.runs) view.colours.set(name, colour);
  }
}

// Plots are drawn as they scroll into view, since there may be hundreds, and one at a time, so the page stays responsive.

const plots = new Set(), visible = new Set(), stale = new Set();
let drawing = Promise.resolve(), dragging = null;
const watcher = new IntersectionObserver(
  (entries) => {
    for (const entry of entries) visible[entry.isIntersecting ? "add" : "delete"](entry.target);
    drawStale();
  },
  { rootMargin: "50px" },
);

const figure = (key, title, describe) =>
  h("figure", { key }, h("figcaption", {}, title), h("div", { className: "plot", describe }));

function adopt(plot) {
  if (plots.has(plot)) return;
  for (const set of [plots, stale]) set.add(plot);
  watcher.observe(plot);
  new ResizeObserver(() => plot.drawn && plot.offsetWidth && plot.offsetWidth !== plot.layout.width && drawAll()).observe(plot);
  plot.onpointerdown = () => (dragging = new Promise((done) => (window.onpointerup = window.onpointercancel = done)));
}

function drawAll() {
  for (const plot of plots) {
    if (plot.isConnected) stale.add(plot);
    else {
      for (const set of [plots, stale, visible]) set.delete(plot);
      watcher.unobserve(plot);
      Plotly.purge(plot);
    }
  }
  return drawStale();
}

function drawStale() {
  return (drawing = drawing.then(async () => {
    for (const plot of [...visible].sort((a, b) => a.offsetTop - b.offsetTop)) {
      if (plot.isConnected && stale.delete(plot)) await draw(plot).catch((error) => isOffline || reportError(error));
      await new Promise((done) => setTimeout(done));
    }
  }));
}

async function draw(plot) {
  const { traces, xaxis, yaxis, shapes, onZoom } = await plot.describe();
  const axis = { gridcolor: themed("line"), linecolor: themed("line"), zeroline: false, automargin: true, exponentformat: "power" };
  const layout = {
    width: plot.offsetWidth,
    height: plot.offsetHeight,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: themed("dim"), size: 11, family: "system-ui, sans-serif" },
    hoverlabel: { bgcolor: themed("card"), font: { color: themed("text") }, align: "left" },
    modebar: { bgcolor: themed("card"), color: themed("dim"), activecolor: themed("text") },
    margin: { l: 48, r: 16, t: 12, b: 28 },
    showlegend: false,
    uirevision: onZoom ? undefined : String(view.logarithmic), // Plotly keeps the zoom that the view does not
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, type: view.logarithmic ? "log" : "linear", ...yaxis },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes,
  };
  const [earlier, drawn] = [plot.drawn, JSON.stringify([traces, layout])];
  if (drawn === earlier || !plot.isConnected) return;
  plot.drawn = drawn;
  await Plotly.react(plot, traces, layout, { modeBarButtons: [["toImage"]], displaylogo: false, doubleClick: "autosize", showTips: false });
  if (!earlier && onZoom) plot.on("plotly_relayout", onZoom);
}

function zoom(key, change) {
  const range = (axis) => `${axis}.range[0]` in change && [change[`${axis}.range[0]`], change[`${axis}.range[1]`]];
  if (change["xaxis.autorange"]) return chooseAndDraw({ range: null, yRanges: new Map() });
  if (range("yaxis")) view.yRanges.set(key, range("yaxis"));
  return chooseAndDraw({ range: range("xaxis") || view.range });
}

// Only the points in the zoomed range and the next on each side, so that the y axis fits them.
function zoomed(line) {
  if (!view.range) return line;
  const [first, last] = view.range.map((end) => line.x.filter((x) => x < end).length);
  const cut = (values) => (Array.isArray(values) ? values.slice(Math.max(0, first - 1), last + 1) : values);
  return Object.fromEntries(Object.entries(line).map(([name, values]) => [name, cut(values)]));
}

function curve({ x, y }, name, line) {
  const mode = x.length < 8 && line.width > 1 ? "lines+markers" : "lines";
  return { x, y, mode, line: { ...line, simplify: false }, marker: { color: line.color, size: 5 }, text: escaped(name), hoverinfo: "x+y+text" };
}

// Plotly's time goes by the trace, so where there are many, those that look alike become one with gaps.
function merged(traces) {
  if (traces.length <= MOST_TRACES) return traces;
  const byLook = new Map();
  for (const { x, y, text, ...look } of traces) {
    const key = JSON.stringify(look);
    const all = byLook.get(key) ?? byLook.set(key, { ...look, x: [], y: [], text: [] }).get(key);
    all.x.push(...x, null), all.y.push(...y, null), all.text.push(...x.map(() => text), "");
  }
  return [...byLook.values()];
}

async function metricPlot(chart) {
  const [runs, groups] = [data.runs.filter(isShown), data.groups];
  const names = new Set(runs.map((run) => run.name));
  const answer = await source.chart(chart.key, [...names]);
  const bands = answer.bands.filter((band) => band.runs.every((name) => names.has(name))).map((band) => ({ ...zoomed(band), runs: band.runs }));
  const pooled = new Set(bands.flatMap((band) => band.runs));
  const lines = answer.lines.filter((line) => names.has(line.run) && (view.seeds || !pooled.has(line.run)));
  const traces = lines.map((line) => {
    const colour = colourOf(line.run);
    const style = pooled.has(line.run) ? { color: faded(colour, lines.length > 30 ? 0.15 : 0.3), width: 1 } : { color: colour, width: 1.6 };
    return curve(zoomed(line), line.run, style);
  });
  for (const { runs, x, low, high } of bands) {
    const outline = { x: [...x, ...x.toReversed()], y: [...low, ...high.toReversed()], mode: "none", hoverinfo: "skip" };
    traces.push({ ...outline, fill: "toself", fillcolor: faded(colourOf(runs[0]), bands.length > 6 ? 0.08 : 0.16) });
  }
  for (const band of bands) {
    const name = groups.find((group) => group.runs.includes(band.runs[0]))?.name;
    traces.push(curve(band, `${name} (${band.runs.length} seeds)`, { color: colourOf(band.runs[0]), width: 2.2 }));
  }
  const marks = (view.marks ? runs : [])
    .filter((run) => chart.runs.includes(run.name))
    .flatMap((run) => run.events.filter((event) => event.kind !== "eager").map((event) => ({ ...event, run: run.name })));
  const markers = {
    x: marks.map((mark) => mark[view.axis]),
    y: marks.map(() => 1),
    yaxis: "y2",
    mode: "markers",
    cliponaxis: false,
    marker: {
      size: 8,
      color: marks.map((mark) => themed(severityOf(mark))),
      symbol: marks.map((mark) => (mark.kind === "finding" ? "triangle-down" : "diamond")),
    },
    text: marks.map((mark) => `${escaped(mark.run)}<br>${wrapped(mark.message)}`),
    hoverinfo: "text",
  };
  const shapes = (marks.length > 12 ? [] : marks).map((mark) => ({
    type: "line", layer: "below", yref: "paper", y0: 0, y1: 1, x0: mark[view.axis], x1: mark[view.axis],
    line: { color: faded(themed(severityOf(mark)), 0.4), width: 1, dash: "dot" },
  }));
  const limits = (range) => ({ range: range?.slice(), autorange: !range });
  const xaxis = { exponentformat: "SI", rangemode: "tozero", ticksuffix: view.axis === "seconds" ? " s" : "", ...limits(view.range) };
  const isCount = /(updates|episodes|steps_per_second)$/.test(chart.title);
  const yaxis = { ...(isCount && { exponentformat: "SI" }), ...limits(view.yRanges.get(chart.key)) };
  return { traces: [...merged(traces), markers], shapes, xaxis, yaxis, onZoom: (change) => zoom(chart.key, change) };
}

// The frame: controls above, and the runs at the side.

function header() {
  const box = (name, label, others) =>
    h("label", { className: "row" }, h("input", { type: "checkbox", checked: view[name], onchange: () => chooseAndDraw({ [name]: !view[name], ...others }) }), label);
  const unzoomed = { range: null, yRanges: new Map() };
  const axes = ["steps", "seconds"].map((axis) => h("option", {}, axis));
  const running = data.runs.filter((run) => run.status === "running").length;
  const [className, status] = isOffline ? ["error", "Not connected. Is steadyrl watch still running?"]
    : data.unread ? ["warning", `Reading ${counted(data.unread, "more run")}…`]
    : stored ? ["dim", data.runs.length > 1 && counted(data.runs.length, "run")]
    : ["running", `● Live${running ? `, ${running} running` : ""}`];
  const link = (title) => h("button", { onclick: () => document.querySelector(`[aria-label^="${title}"]`)?.scrollIntoView() }, title);
  return h("header", {},
    h("h1", { className: "cut" }, data.title),
    h("span", { className, role: "status" }, status),
    data.runs.length > 0 && [
      h("nav", {}, ["Results", "Findings", "Health", "Settings", "Runs"].map(link)),
      (view.range || view.yRanges.size > 0) && h("button", { onclick: () => chooseAndDraw(unzoomed) }, "Reset zoom"),
      h("select", { ariaLabel: "x axis", value: view.axis, onchange: (it) => chooseAndDraw({ axis: it.target.value, ...unzoomed }) }, axes),
      data.groups.length < data.runs.length && box("seeds", "each seed"),
      box("marks", "events"),
    ],
    box("logarithmic", "log scale", { yRanges: new Map() }),
  );
}

function entry(name, members, score, ...below) {
  const checked = members.every(isChosen);
  const onchange = () => chooseAndDraw(members.forEach((it) => view.chosen.set(it.name, !checked)));
  return h("div", { key: name, className: "entry", style: tinted(members[0].name) },
    h("div", { className: "row" },
      h("label", { className: "row", title: name },
        h("input", { type: "checkbox", checked, indeterminate: !checked && members.some(isChosen), onchange }),
        h("span", { className: "cut" }, name),
      ),
      h("button", { onclick: () => only(members) }, "only"),
      score,
    ),
    below,
  );
}

function groupEntry(group) {
  const runs = membersOf(group).filter(matches);
  if (!runs.length) return null;
  const score = (value) => h("span", { title: "The latest return; of seeds, the interquartile mean" }, shown(value));
  const statuses = unique(runs.map((run) => run.status)).map((status) => {
    const count = runs.filter((run) => run.status === status).length;
    return h("span", { className: status }, count < runs.length ? `${count} ${status}` : status);
  });
  const steps = sum(runs.map((run) => run.steps ?? 0)) / runs.length;
  const done = sum(runs.map((run) => Math.min(1, run.steps / (run.limit ?? NaN)))) / runs.length;
  const whole = runs.length === 1 ? runs[0] : group; // the filter may leave one seed
  const inGroup = (run) => entry(run.name.split("/").at(-1), [run], [run.status !== "finished" && statusCell(run.status).node, score(run.return_mean)]);
  return h("div", { key: group.name },
    entry(whole.name, runs, score(whole.return_mean),
      h("small", { className: "row dim" }, h("span", { className: "cut", title: runs[0].about }, runs[0].about)),
      h("small", { className: "row dim" }, h("span", { className: "row cut" }, statuses), `${compact(steps).replace("K", "k")} steps`),
      runs.some((run) => run.status === "running") && done >= 0 && h("div", { className: "bar", style: `--done: ${100 * done}%` }),
    ),
    runs.length > 1 && folded(`seeds of ${group.name}`, counted(runs.length, "seed"), () => runs.map(inGroup)),
  );
}

function sidebar() {
  const studyEntry = (study) =>
    entry(study.name, [study, ...data.runs.filter((run) => study.runs.includes(run.name))], null,
      h("small", { className: "row dim" }, h("span", { className: "cut" }, study.about), statusCell(study.status).node),
    );
  return h("aside", {},
    h("div", { className: "row" },
      h("input", { type: "search", placeholder: "Filter", value: view.filter, oninput: (it) => chooseAndDraw({ filter: it.target.value }) }),
      h("button", { onclick: () => chooseAndDraw({ chosen: new Map(), othersChosen: true }) }, "all"),
      h("button", { onclick: () => only([]) }, "none"),
    ),
    data.studies.filter(matches).map(studyEntry),
    data.groups.map(groupEntry),
  );
}

// The sections.

function findingsSection(runs) {
  const found = runs.flatMap((run) => run.findings.map((finding) => ({ ...finding, run })));
  const told = (it) => [
    h("p", {}, it.explanation),
    it.remedy && h("p", {}, "Try ", h("code", {}, it.remedy)),
  ];
  const where = (it) => [runLabel(it.run), h("span", { className: "dim" }, ` at step ${shown(it.steps)}`)];
  const cards = ["error", "warning", "note"].flatMap((severity) =>
    unique(found.filter((it) => it.severity === severity).map((it) => it.code)).map((code) => {
      const [first, ...others] = found.filter((it) => it.severity === severity && it.code === code);
      const key = `${severity}: ${code}`;
      return h("article", { key, style: `--colour: var(--${severity})` },
        h("p", {}, h("strong", { className: severity }, key), " ", where(first)),
        told(first),
        others.length > 0 && folded(key, `${others.length} more like it`, () => h("div", {}, others.map((it) => [h("p", {}, where(it)), told(it)]))),
      );
    }),
  );
  const failures = runs.filter((run) => run.failure).map((run) =>
    h("article", { key: run.name, style: "--colour: var(--error)" },
      h("p", {}, h("strong", { className: "error" }, "failed"), " ", runLabel(run)),
      h("p", {}, run.failure),
    ),
  );
  return section("Findings", failures, cards, !failures.length && !cards.length && dim("The doctor has found nothing."));
}

function videosSection(runs) {
  const filmed = runs.filter((run) => run.videos.length), leftOut = sum(runs.map((run) => run.videos_left_out));
  const player = (run) => {
    const file = [view.videos.get(run.name), playing.get(run.name)].find((it) => run.videos.includes(it)) ?? run.videos[0];
    const pin = (chosen) => choose(void (playing.delete(run.name), view.videos.set(run.name, chosen))); // with none, it follows the run
    const steps = run.videos.map((value) => h("option", { key: value, value }, `step ${shown(Number(value.match(/\d+/)))}`));
    return h("figure", { key: run.name },
      h("figcaption", { className: "cut", title: run.name }, runLabel(run)),
      h("video", { controls: true, muted: true, src: source.video(run.name, file), onplay: () => playing.set(run.name, file), onpause: () => playing.delete(run.name) }),
      h("select", { ariaLabel: `Video of ${run.name}`, value: file, onchange: ({ target }) => pin(target.selectedIndex ? target.value : null) }, steps),
    );
  };
  return filmed.length + leftOut > 0 && section("Videos",
    h("div", { className: "grid" }, filmed.slice(0, MOST_VIDEOS).map(player)),
    filmed.length > MOST_VIDEOS && dim(`Choose fewer runs to see the other ${filmed.length - MOST_VIDEOS}.`),
    leftOut > 0 && dim(`${shown(leftOut)} more are in videos/.`),
  );
}

function settingsSection(runs, charts) {
  const keys = unique([...runs.flatMap((run) => Object.keys(run.settings)), ...Object.keys(data.settings)]);
  const value = (run, key) => run.settings[key] ?? data.settings[key] ?? "";
  const cell = (run, key) => ({ value: value(run, key), node: [value(run, key), run.notes[key] && h("small", { className: "dim" }, run.notes[key])] });
  const notable = keys.filter((key) => runs.some((run) => run.notes[key] || value(run, key) !== value(runs[0], key)));
  const common = keys.filter((key) => !notable.includes(key) && value(runs[0], key)).map((key) => [key, value(runs[0], key)]);
  const [headings, rows] = runs.length > notable.length
    ? [["run", ...notable], runs.map((run) => [runCell(run), ...notable.map((key) => cell(run, key))])]
    : [["setting", ...runs.map((run) => run.name)], notable.map((key) => [key, ...runs.map((run) => cell(run, key))])];
  return section("Settings in force",
    charts,
    notable.length > 0 && table("settings", headings, rows),
    folded("common", runs.length > 1 ? "Settings in common" : "Settings that have not changed", () => table("common", ["setting", "value"], common), !notable.length),
  );
}

function eventsSection(runs) {
  const rows = runs.flatMap((run) => run.events.filter((it) => it.kind !== "finding").map((it) => [runCell(run), it.steps, it.kind, it.message]));
  const leftOut = sum(runs.map((run) => run.events_left_out));
  return rows.length > 0 && section("Changes and events",
    table("events", ["run", "step", "kind", "message"], rows),
    leftOut > 0 && dim(`${shown(leftOut)} more are in events.jsonl.`),
  );
}

function timeTable(runs) {
  const parts = unique(runs.flatMap((run) => Object.keys(run.time)));
  const share = (value, run) => ({ value, node: [duration(value), h("meter", { value: value / (run.seconds || 1) || 0 })] });
  const rest = (run) => Math.max(0, run.seconds - (run.time.collecting ?? 0) - (run.time.learning ?? 0));
  const rows = runs.map((run) => [runCell(run), ...[...parts.map((it) => run.time[it] ?? 0), rest(run)].map((it) => share(it, run))]);
  return [
    table("time", ["run", ...parts, "the rest"], rows),
    dim("Collecting is the learner's wait for envs and acting. The rest is evaluating, saving and hooks."),
  ];
}

function runSections(runs) {
  const names = new Set(runs.map((run) => run.name));
  const charts = data.charts.filter((chart) => chart.runs.some((name) => names.has(name)));
  const grid = (name, className = "grid") =>
    h("div", { className }, charts.filter((it) => it.section === name).map((it) => figure(it.key, it.title, () => metricPlot(it))));
  const health = unique(charts.map((chart) => chart.section)).filter((name) => name.startsWith("Health"));
  const hasBands = data.groups.some((group) => group.runs.length > 1 && group.runs.every((name) => names.has(name)));
  const time = (value) => value && { value, node: duration(value) };
  const rows = runs.map((run) => [runCell(run), statusCell(run.status), run.steps, run.return_mean, time(run.seconds), run.exact === false ? "no" : "yes"]);
  return [
    section("Results",
      charts.length ? grid("Results", "grid wide") : dim("Nothing has been reported yet."),
      hasBands && dim(h("small", {}, "A thick line is the interquartile mean over seeds. From three seeds, its band is the 95% interval that steadyrl compare gives, cut to the range of the seeds' curves.")),
    ),
    findingsSection(runs),
    videosSection(runs),
    health.map((name) => section(name, grid(name))),
    settingsSection(runs, grid("Settings")),
    eventsSection(runs),
    section("Runs", table("runs", ["run", "status", "steps", "return_mean", "time", "exact"], rows)),
    section("Where the time went", timeTable(runs), grid("Time", "grid wide")),
    h("section", { key: "more" }, folded("more", "More curves", () => grid("More"))),
  ];
}

function parameterPlot(study, at) {
  const trials = study.trials.filter((trial) => trial.score !== null).reverse(); // the best is drawn last
  const values = trials.map((trial) => trial.values[at]);
  const isNumeric = values.every((value) => typeof value === "number");
  const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0]));
  const trace = {
    x: isNumeric ? values : values.map(escaped),
    y: trials.map((trial) => trial.score),
    mode: "markers",
    marker: { size: trials.map((it) => (it.rank === 1 ? 11 : 7)), opacity: 0.8, color: trials.map((it) => palette()[+(it.rank === 1)]) },
    text: trials.map((trial) => `trial ${trial.id}`),
    hoverinfo: "x+y+text",
  };
  const type = !isNumeric ? "category" : least > 0 && most / least > 30 ? "log" : "linear";
  return { traces: [trace], xaxis: { type, categoryorder: "category ascending", dtick: type === "log" ? 1 : undefined } };
}

function studySection(study) {
  const hasErrors = study.trials.some((trial) => trial.error);
  const rows = study.trials.map((it) => [it.rank, it.id, statusCell(it.status), it.score, ...it.values, ...(hasErrors ? [it.error] : [])]);
  const headings = ["rank", "trial", "status", study.metric, ...study.parameters, ...(hasErrors ? ["error"] : [])];
  const style = (at) => (at ? { color: faded(palette()[0], 0.45), width: 1 } : { color: palette()[1], width: 2.2 });
  const progress = () => ({
    traces: study.curves.map((it, at) => curve(it, `trial ${it.id}`, style(at))).reverse(),
    xaxis: { exponentformat: "SI" },
  });
  return section(`Study ${study.name}`,
    dim(`Each parameter against ${study.metric}, of which ${study.mode === "max" ? "more" : "less"} is better.`),
    h("div", { className: "grid" },
      study.parameters.map((name, at) => figure(name, name, () => parameterPlot(study, at))),
      study.curves.length > 0 && figure("", `The best trials, by ${study.curves_by}`, progress),
    ),
    table(`trials of ${study.name}`, headings, rows),
  );
}

function sections() {
  const [runs, studies] = [data.runs.filter(isShown), data.studies.filter(isShown)];
  const problems = [...data.problems, ...runs.flatMap((run) => run.problems)];
  const nothing = data.runs.length + data.studies.length ? "No run is chosen." : "No runs yet. They appear here as they start.";
  return [
    problems.length > 0 && section("Could not be read", h("article", { style: "--colour: var(--error)" }, problems.map((it) => h("p", {}, it)))),
    data.left_out > 0 && dim(`These are the ${data.runs.length + data.unread} runs that reported last. Name a smaller folder to see the other ${shown(data.left_out)}.`),
    studies.map(studySection),
    runs.length > 0 && runSections(runs),
    runs.length + studies.length === 0 && !data.unread && h("p", { className: "dim empty" }, nothing),
  ];
}

function show(overview) {
  const isFirst = !data;
  data = overview;
  runsByName = new Map(data.runs.map((run) => [run.name, run]));
  render();
  if (isFirst) scrollTo(0, view.scroll);
  return drawAll();
}

// A page that is slow to refresh does so less often, and a hidden one not at all: the cores are for training.
async function follow() {
  for (let earlier; ; ) {
    await new Promise(requestAnimationFrame);
    await dragging;
    const started = performance.now();
    const text = await fetched("overview").catch(() => null);
    if (text !== earlier) await (text ? show(JSON.parse(text)) : data && render());
    earlier = text;
    const pause = data?.unread && text ? 0 : Math.max(POLL_MILLISECONDS, Math.min(4 * (performance.now() - started), 10_000));
    await new Promise((done) => setTimeout(done, pause));
  }
}

document.head.append(Object.assign(document.createElement("script"), { text: await unpacked("plotly") }));
history.scrollRestoration = "manual";
addEventListener("beforeunload", () => history.replaceState({ ...view, scroll: scrollY }, ""));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => chooseAndDraw(theme.clear()));
stored ? show(stored.overview) : follow();
