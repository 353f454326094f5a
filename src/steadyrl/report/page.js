// Every text of the user's reaches the page as a text node, and Plotly only through `escaped`.

const MOST_TABLE_ROWS = 500;
const view = { axis: "steps", logarithmic: false, marks: true, hidden: new Set(), range: null };
const plots = new Map(); // element -> the function that gives its traces and layout
const visible = new Set();
const stale = new Set();

async function unpacked(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child !== null && child !== false));
  return made;
}

const escaped = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const wrapped = (text) => text.slice(0, 400).match(/.{1,70}(\s|$)|.{1,70}/g)?.map(escaped).join("<br>") ?? "";
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const colour = (index) => themed("series").split(" ").at(index % 8);
const faded = (hex, alpha) => `rgba(${hex.match(/\w\w/g).map((pair) => parseInt(pair, 16))},${alpha})`;
const groupOf = (run) => data.groups.findIndex((group) => group.runs.includes(run));
const eventColour = (event) => (["error", "warning"].includes(event.severity) ? event.severity : "change");

function shown(value) {
  if (typeof value !== "number") return value ?? "–";
  const isWhole = Number.isInteger(value) || Math.abs(value) >= 1000;
  return isWhole ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(4)));
}

// A cell is a value, or {value, node} where it is shown as more than that.
function table(headings, rows) {
  const valueOf = (cell) => (cell?.node ? cell.value : cell) ?? null;
  const kinds = headings.map((_, at) => (rows.some((row) => typeof valueOf(row[at]) === "number") ? "number" : ""));
  const body = element("tbody");
  const cell = (it, at) => element("td", { className: kinds[at] }, it?.node ?? shown(it));
  const fill = () => body.replaceChildren(...rows.slice(0, MOST_TABLE_ROWS).map((row) => element("tr", {}, row.map(cell))));
  const heads = headings.map((heading, at) =>
    element("th", { className: kinds[at] }, element("button", { onclick: () => sortBy(at) }, heading)),
  );
  function sortBy(at) {
    const sign = heads[at].ariaSort === "ascending" ? -1 : 1;
    heads.forEach((head, other) => (head.ariaSort = other !== at ? null : sign > 0 ? "ascending" : "descending"));
    rows.sort((first, second) => {
      const [a, b] = [valueOf(first[at]), valueOf(second[at])];
      if (a === null || b === null) return (a === null) - (b === null);
      const areNumbers = typeof a === "number" && typeof b === "number";
      return sign * (areNumbers ? a - b : String(a).localeCompare(String(b), "en", { numeric: true }));
    });
    fill();
  }
  fill();
  return [
    element("div", { className: "table" }, element("table", {}, element("thead", {}, element("tr", {}, heads)), body)),
    rows.length > MOST_TABLE_ROWS && element("p", {}, `The first ${MOST_TABLE_ROWS} of ${shown(rows.length)}, as sorted.`),
  ];
}

// Plots are drawn as they scroll into view, since there may be hundreds.
const watcher = new IntersectionObserver(
  (entries) => {
    for (const entry of entries) visible[entry.isIntersecting ? "add" : "delete"](entry.target);
    drawStale();
  },
  { rootMargin: "300px" },
);

function figure(title, describe) {
  const plot = element("div", { className: "plot" });
  plots.set(plot, describe);
  stale.add(plot);
  watcher.observe(plot);
  return element("figure", {}, element("figcaption", {}, title), plot);
}

function drawStale() {
  for (const plot of visible) {
    if (!stale.delete(plot)) continue;
    const { traces, xaxis, yaxis, shapes, followsZoom } = plots.get(plot)();
    const grid = themed("line");
    const axis = { gridcolor: grid, linecolor: grid, zeroline: false, automargin: true, exponentformat: "power" };
    const layout = {
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { color: themed("dim"), size: 11, family: "system-ui, sans-serif" },
      hoverlabel: { bgcolor: themed("card"), font: { color: themed("text") }, align: "left" },
      modebar: { bgcolor: themed("card"), color: themed("dim"), activecolor: themed("text") },
      margin: { l: 44, r: 14, t: 14, b: 36 },
      showlegend: false,
      xaxis: { ...axis, ...xaxis, title: { text: xaxis.title, standoff: 4 } },
      yaxis: { ...axis, type: view.logarithmic ? "log" : "linear", ...yaxis },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      shapes,
    };
    const isNew = !plot.layout;
    Plotly.react(plot, traces, layout, { responsive: true, modeBarButtons: [["resetScale2d", "toImage"]], displaylogo: false, doubleClick: "autosize" });
    if (isNew && followsZoom) plot.on("plotly_relayout", zoomAll);
  }
}

function zoomAll(change) {
  if ("xaxis.range[0]" in change) redraw({ range: [change["xaxis.range[0]"], change["xaxis.range[1]"]] });
  else if (change["xaxis.autorange"]) redraw({ range: null });
}

function redraw(changes = {}) {
  Object.assign(view, changes);
  for (const plot of plots.keys()) stale.add(plot);
  for (const swatch of document.querySelectorAll(".swatch")) swatch.style.background = colour(swatch.group);
  drawStale();
}

function curve(x, y, name, line) {
  const mode = x.length < 8 ? "lines+markers" : "lines";
  return { x, y, mode, line, marker: { color: line.color }, text: escaped(name), hoverinfo: "x+y+text" };
}

function metricPlot(chart) {
  const traces = [];
  const lines = chart.lines.filter((line) => !view.hidden.has(groupOf(line.run)));
  const bands = chart.bands.filter((band) => band[view.axis] && !view.hidden.has(band.group));
  for (const line of lines) {
    const group = groupOf(line.run);
    const isPooled = bands.some((band) => band.group === group);
    const style = isPooled ? { color: faded(colour(group), 0.3), width: 1 } : { color: colour(group), width: 1.6 };
    traces.push(curve(line[view.axis], line.y, data.runs[line.run].name, { ...style, simplify: false }));
  }
  for (const { group, [view.axis]: { x, y, low, high } } of bands) {
    const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    traces.push({ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: faded(colour(group), 0.16) });
    traces.push(curve(x, y, data.groups[group].name, { color: colour(group), width: 2.2 }));
  }
  const marks = (view.marks ? lines : []).flatMap(({ run }) =>
    data.runs[run].events.filter((event) => event.kind !== "eager").map((event) => ({ ...event, run: data.runs[run].name })),
  );
  traces.push({
    name: "events",
    x: marks.map((mark) => mark[view.axis]),
    y: marks.map(() => 1),
    yaxis: "y2",
    mode: "markers",
    cliponaxis: false,
    marker: {
      size: 9,
      color: marks.map((mark) => themed(eventColour(mark))),
      symbol: marks.map((mark) => (mark.kind === "finding" ? "triangle-down" : "diamond")),
    },
    text: marks.map((mark) => `${escaped(mark.run)}<br>${wrapped(mark.message)}`),
    hoverinfo: "text",
  });
  const shapes = (marks.length > 30 ? [] : marks).map((mark) => ({
    type: "line", layer: "below", yref: "paper", y0: 0, y1: 1, x0: mark[view.axis], x1: mark[view.axis],
    line: { color: faded(themed(eventColour(mark)), 0.6), width: 1, dash: "dot" },
  }));
  const xaxis = { title: view.axis, exponentformat: "SI", range: view.range?.slice(), autorange: !view.range };
  const isCount = ["updates", "episodes", "steps_per_second"].includes(chart.title);
  return { traces, shapes, xaxis, yaxis: isCount ? { exponentformat: "SI" } : {}, followsZoom: true };
}

function chartsOf(section, className = "grid") {
  const charts = data.charts.filter((chart) => chart.section === section);
  return element("div", { className }, charts.map((chart) => figure(chart.title, () => metricPlot(chart))));
}

function section(title, ...content) {
  return element("section", {}, element("h2", {}, title), content.flat());
}

const swatch = (group) => element("span", { className: "swatch", group });
const runCell = (run) => ({ value: data.runs[run].name, node: element("span", {}, swatch(groupOf(run)), data.runs[run].name) });

function header() {
  const box = (checked, onChange, ...label) =>
    element("label", {}, element("input", { type: "checkbox", checked, onchange: (it) => onChange(it.target.checked) }), " ", ...label);
  const show = (group) => (on) => redraw(void view.hidden[on ? "delete" : "add"](group));
  const axes = ["steps", "seconds"].map((axis) => element("option", {}, axis));
  const axis = element("select", { onchange: (it) => redraw({ axis: it.target.value, range: null }) }, axes);
  return element("header", {},
    element("h1", {}, data.title),
    data.groups.length > 1 && data.groups.map((group, at) => box(true, show(at), swatch(at), group.name)),
    data.runs.length > 0 && [element("label", {}, "by ", axis), box(true, (marks) => redraw({ marks }), "events")],
    box(false, (logarithmic) => redraw({ logarithmic }), "log scale"),
  );
}

function eventsSection() {
  const rows = data.runs.flatMap((run, at) =>
    run.events.map((event) => {
      const kind = event.kind === "finding" ? `${event.severity}: ${event.code}` : event.kind;
      const node = element("span", { className: eventColour(event) }, kind);
      return [runCell(at), event.steps, { value: kind, node }, event.message];
    }),
  );
  const leftOut = data.runs.reduce((sum, run) => sum + run.events_left_out, 0);
  return rows.length > 0 && section("Findings and changes",
    table(["run", "step", "kind", "message"], rows),
    leftOut > 0 && element("p", {}, `${shown(leftOut)} more are in events.jsonl.`),
  );
}

function timeSection() {
  const parts = [...new Set(data.runs.flatMap((run) => Object.keys(run.time)))];
  const share = (seconds, run) => {
    const meter = element("meter", { value: seconds / (run.seconds || 1) || 0 });
    return { value: seconds, node: element("span", {}, `${shown(seconds)} s`, meter) };
  };
  const rest = (run) => Math.max(0, run.seconds - (run.time.collecting ?? 0) - (run.time.learning ?? 0));
  const rows = data.runs.map((run, at) => [runCell(at), ...[...parts.map((it) => run.time[it] ?? 0), rest(run)].map((it) => share(it, run))]);
  return section("Where the time went",
    table(["run", ...parts, "the rest"], rows),
    element("p", {}, "Collecting is the learner's wait for envs and acting. The rest is evaluating, saving and hooks."),
    chartsOf("Time", "grid wide"),
  );
}

function settingsSection() {
  const differing = data.settings.filter((setting) => setting.differs);
  const common = data.settings.filter((setting) => !setting.differs).map((setting) => [setting.key, setting.values[0]]);
  const rows = differing.map((setting) => [setting.key, ...setting.values]);
  return [
    rows.length > 0 && section("Config differences", table(["setting", ...data.runs.map((run) => run.name)], rows)),
    element("details", {}, element("summary", {}, rows.length ? "Settings in common" : "Settings"), table(["setting", "value"], common)),
  ];
}

function videosSection() {
  const player = (video) =>
    element("figure", {},
      element("figcaption", {}, `${data.runs[video.run].name}, step ${shown(Number(video.file.match(/\d+/)))}`),
      element("video", { controls: true, loop: true, muted: true, src: `data:video/mp4;base64,${video.mp4}` }),
    );
  return data.videos.length + data.videos_left_out > 0 && section("Videos",
    element("div", { className: "grid" }, data.videos.map(player)),
    data.videos_left_out > 0 && element("p", {}, `${data.videos_left_out} more, too large for this file, are in videos/.`),
  );
}

function runSections() {
  const rows = data.runs.map((run, at) => [runCell(at), run.status, run.steps, run.return_mean, run.seconds, run.exact === false ? "no" : "yes"]);
  const health = [...new Set(data.charts.map((chart) => chart.section))].filter((name) => name.startsWith("Health"));
  const pooling = "Thick lines are the interquartile mean over seeds, with its 95% bootstrap interval or, for up to five seeds, their range. Thin ones are the runs.";
  return [
    section("Results",
      data.charts.length ? chartsOf("Results", "grid wide") : element("p", {}, "Nothing has been reported yet."),
      data.groups.length < data.runs.length && element("p", {}, pooling),
    ),
    eventsSection(),
    ...health.map((name) => section(name, chartsOf(name))),
    videosSection(),
    section("Runs", table(["run", "status", "steps", "return_mean", "seconds", "exact"], rows)),
    timeSection(),
    ...settingsSection(),
    element("details", {}, element("summary", {}, "More curves"), chartsOf("More")),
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
    marker: { size: trials.map((it) => (it.rank === 1 ? 11 : 7)), opacity: 0.8, color: trials.map((it) => colour(+(it.rank === 1))) },
    text: trials.map((trial) => `trial ${trial.id}`),
    hoverinfo: "x+y+text",
  };
  const type = !isNumeric ? "category" : least > 0 && most / least > 30 ? "log" : "linear";
  return { traces: [trace], xaxis: { type, categoryorder: "category ascending", dtick: type === "log" ? 1 : undefined } };
}

function studySections(study) {
  const hasErrors = study.trials.some((trial) => trial.error);
  const rows = study.trials.map((it) => [it.rank, it.id, it.status, it.score, ...it.values, ...(hasErrors ? [it.error] : [])]);
  const headings = ["rank", "trial", "status", study.metric, ...study.parameters, ...(hasErrors ? ["error"] : [])];
  const progress = () => ({
    traces: study.curves
      .map((it, at) => curve(it.x, it.y, `trial ${it.id}`, { color: at ? faded(colour(0), 0.45) : colour(1), width: at ? 1 : 2.2 }))
      .reverse(),
    xaxis: { title: study.curves_by, exponentformat: "SI" },
  });
  const scatters = study.parameters.map((name, at) => figure(name, () => parameterPlot(study, at)));
  return [
    section(`Each parameter against ${study.metric} (${study.mode === "max" ? "more" : "less"} is better)`,
      element("div", { className: "grid wide" }, scatters, study.curves.length > 0 && figure(`The best ${study.curves.length} trials`, progress)),
    ),
    section("Trials", table(headings, rows), data.runs.length > 0 && element("p", {}, "The best of them follow in full.")),
  ];
}

const data = JSON.parse(await unpacked("data"));
document.head.append(element("script", { text: await unpacked("plotly") }));
document.title = data.title;
document.body.append(header(), element("main", {}, data.study && studySections(data.study), data.runs.length > 0 && runSections()));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => redraw());
redraw();
