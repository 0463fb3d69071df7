// The charts, and the controls that change them.

const SYMBOLS = {
  resume: "triangle-right",
  change: "diamond",
  rollback: "triangle-left",
  spike: "triangle-down",
  "non-finite": "x",
};
const TIME_UNITS = [["days", 86400], ["hours", 3600], ["minutes", 60], ["seconds", 1]];
const DRAWN_UNSEEN = 30; // Further charts are drawn once they scroll into view.
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const charts = all(".chart");
const style = getComputedStyle(document.documentElement);
const color = (name) => style.getPropertyValue(`--${name === "non-finite" ? "spike" : name}`).trim();
// Plotly reads some HTML in its labels, and names and settings are the user's text.
const plain = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

const state = { axis: "steps", title: "step", unit: 1, whole: [0, 1], view: [0, 1], horizon: 0, hidden: new Set() };
const placeOn = (track) => (step) => position(track, state.axis, step) / state.unit;
const shownRuns = () => [...runs.entries()].filter(([index]) => !state.hidden.has(index));

function extent(axis) {
  let [low, high] = [Infinity, -Infinity];
  for (const track of runs.flatMap((run) => [run, ...run.branches])) {
    const ends = Object.values(track.lines).flatMap(({ x }) => (x.length ? [x[0], x.at(-1)] : []));
    for (const end of ends.map((step) => position(track, axis, step)).filter(Number.isFinite)) {
      [low, high] = [Math.min(low, end), Math.max(high, end)];
    }
  }
  return low <= high ? [low, high] : [0, 1];
}

function useAxis(axis) {
  const [low, high] = extent(axis);
  const [name, seconds] = TIME_UNITS.find(([, size]) => high >= 3 * size) ?? TIME_UNITS.at(-1);
  const margin = Math.max((high - low) / 100, axis === "steps" ? 1 : high / 1000);
  state.axis = axis;
  state.title = { steps: "step", tokens: "tokens", time: `${name} of training` }[axis];
  state.unit = axis === "time" ? seconds : 1;
  state.whole = [(low - margin) / state.unit, (high + margin) / state.unit];
  return show(state.whole);
}

// One trace for the curves of several tracks.
function line(chart, pairs, name, colorName) {
  const buckets = Math.min(chart.clientWidth || 400, 1000);
  const points = { x: [], y: [], customdata: [] };
  for (const [track, curve] of pairs) thin(curve, placeOn(track), state.view, buckets, points);
  const sparse = pairs.length === 1 && pairs[0][1].x.length <= (chart.id.startsWith("metric") ? 25 : 1);
  return {
    ...points,
    mode: sparse ? "lines+markers" : "lines",
    meta: plain(name),
    line: { color: color(colorName), width: 1.3, simplify: false },
    marker: { size: 5 },
    hovertemplate: "%{meta}<br>step %{customdata:,}: %{y:.5g}<extra></extra>",
  };
}

function sharedLines(chart) {
  const smooth = state.horizon && "smooth" in chart.dataset;
  const [behind, front] = [[], []];
  for (const [index, run] of shownRuns()) {
    const tint = run.until === null ? `run${index % 20}` : "trunk";
    const branches = run.branches.filter(({ lines }) => lines[chart.id]).map((at) => [at, at.lines[chart.id]]);
    if (branches.length) behind.push(line(chart, branches, `${run.name}, abandoned`, "branch"));
    if (!run.lines[chart.id]) continue;
    const raw = line(chart, [[run, rawCurve(run, chart.id)]], run.name, tint);
    if (smooth) {
      behind.push({ ...raw, opacity: 0.3 }); // So that spikes still show.
      const average = line(chart, [[run, smoothCurve(run, chart.id, state.horizon)]], `${run.name}, smoothed`, tint);
      front.push({ ...average, line: { ...average.line, width: 1.8 } });
    } else {
      front.push(raw);
    }
  }
  return [...behind.reverse(), ...front.reverse()]; // The first run is drawn on top.
}

function sectionLines(chart) {
  const [run, stacked] = [runs[chart.dataset.run], "stacked" in chart.dataset];
  return run.sections[chart.dataset.chart].map((curve, index) => ({
    x: Array.from(curve.x, placeOn(run)),
    y: Array.from(curve.y),
    customdata: Array.from(curve.x),
    name: plain(curve.name ?? ""),
    mode: curve.x.length === 1 ? "markers" : "lines",
    // The golden angle keeps any number of neighbours apart.
    line: { color: `hsl(${Math.round(220 + 137.5 * index) % 360},65%,48%)`, width: stacked ? 0.5 : 1.3 },
    ...(stacked && { stackgroup: "shares" }),
    hovertemplate: `step %{customdata:,}: %{y:${stacked ? ".1%" : ".5g"}}`,
  }));
}

// A faint rule through the chart for each event, and a symbol above it.
function marks(kind, withSymbols) {
  const found = shownRuns().flatMap(([index, run]) =>
    run.marks
      .filter((mark) => mark.kind === kind)
      .map((mark) => ({ ...mark, x: placeOn(run)(mark.step), run: run.name, target: `spike-${index}-${mark.number}` }))
      .filter(({ x }) => state.view[0] <= x && x <= state.view[1]),
  );
  if (!found.length) return [];
  const height = kind === "resume" || kind === "rollback" ? 0.92 : 0.975;
  const rules = {
    x: found.flatMap(({ x }) => [x, x, null]),
    y: found.flatMap(() => [0, withSymbols ? height : 1, null]),
    yaxis: "y2",
    mode: "lines",
    line: { color: color(kind), width: 1, dash: "3px,3px" },
    opacity: 0.45,
    hoverinfo: "skip",
  };
  const symbols = {
    name: kind,
    x: found.map(({ x }) => x),
    y: found.map(() => height),
    yaxis: "y2",
    mode: "markers",
    marker: { color: color(kind), symbol: SYMBOLS[kind], size: 10 },
    cliponaxis: false,
    customdata: found.map((mark) => mark.target),
    text: found.map((m) => `${plain(m.run)}: ${kind} at step ${m.step}<br>${plain(m.text)}`),
    hoverinfo: "text",
  };
  // Dozens of rules would hide the curves.
  return [...(found.length <= 12 ? [rules] : []), ...(withSymbols ? [symbols] : [])];
}

// Plotly's own choice labels every digit of each decade, and the labels collide.
function logTicks(lines) {
  let [low, high] = [Infinity, 0];
  for (const y of lines.flatMap((line) => line.y).filter((y) => y > 0)) {
    [low, high] = [Math.min(low, y), Math.max(high, y)];
  }
  const decades = Math.log10(high / low);
  return decades > 0.7 ? { dtick: decades > 2.2 ? Math.ceil(decades / 5) : "D2" } : { nticks: 5 };
}

async function draw(chart) {
  const [main, ofOneRun, isNew] = [chart.id === "ce", "run" in chart.dataset, !chart.data];
  const log = chart.parentElement.querySelector("input").checked;
  const lines = ofOneRun ? sectionLines(chart) : sharedLines(chart);
  const events = ofOneRun ? [] : Object.keys(SYMBOLS).flatMap((kind) => marks(kind, main));
  const axis = { gridcolor: "rgba(28,36,51,0.07)", zeroline: false }; // The marks' grid lies over the curves.
  chart.stale = false;
  await Plotly.react(
    chart,
    [...lines, ...events],
    {
      margin: { l: 48, r: 14, t: 6, b: main ? 34 : 20 },
      font: { family: getComputedStyle(chart).fontFamily, size: 11, color: color("quiet") },
      showlegend: ofOneRun,
      hovermode: "closest",
      xaxis: { ...axis, range: [...state.view], title: { text: main ? state.title : "", standoff: 4 } },
      yaxis: {
        ...axis,
        type: log ? "log" : "linear",
        domain: [0, main && events.length ? 0.88 : 1],
        fixedrange: true,
        automargin: true,
        ...(log && logTicks(lines)),
        ...("stacked" in chart.dataset && { range: [0, 1] }),
        minorloglabels: "complete",
        tickformat: chart.dataset.ticks,
      },
      yaxis2: { range: [0, 1], fixedrange: true, visible: false },
      plot_bgcolor: "rgba(0,0,0,0)",
    },
    { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false },
  );
  if (!isNew) return;
  chart.on("plotly_relayout", (change) => {
    if (change["xaxis.autorange"]) show(state.whole);
    else if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) show([...chart.layout.xaxis.range]);
  });
  chart.on("plotly_click", ({ points: [point] }) => {
    if (ofOneRun || point.data.name !== "spike") return;
    reveal(point.customdata);
    location.hash = point.customdata;
  });
}

function show(range = state.view) {
  state.view = range;
  charts.forEach((chart) => (chart.stale = true));
  const due = (chart, index) => chart.inView || (index < DRAWN_UNSEEN && !chart.closest("details:not([open])"));
  return Promise.all(charts.filter(due).map(draw));
}

function reveal(id) {
  for (let at = document.getElementById(id); at; at = at.parentElement.closest("details")) at.open = true;
}

function watchCharts() {
  const observer = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        target.inView = isIntersecting;
        if (isIntersecting && target.stale) draw(target);
      }
    },
    { rootMargin: "300px" },
  );
  for (const chart of charts) {
    observer.observe(chart);
    chart.parentElement.querySelector("input").addEventListener("change", () => draw(chart));
  }
}

function watchControls() {
  const [axis, slider] = [document.getElementById("axis"), document.getElementById("smoothing")];
  if (!axis) return;
  axis.value = "steps"; // A reload may have restored another.
  for (const option of [...axis.options].slice(1)) option.disabled = !runs.some((run) => run.axes[option.value]);
  axis.addEventListener("change", () => useAxis(axis.value));

  const [first, last] = extent("steps");
  const horizon = () => (+slider.value ? Math.ceil(Math.max((last - first) / 10, 10) ** (slider.value / 100)) : 0);
  const label = () => {
    slider.nextElementSibling.value = horizon() ? `over ${horizon().toLocaleString("en")} steps` : "off";
  };
  // With many steps to a pixel, one run's noise would cover all the others.
  slider.value = runs.length > 1 && last - first > 2000 ? 60 : 0;
  state.horizon = horizon();
  label();
  slider.addEventListener("input", label);
  slider.addEventListener("change", () => {
    state.horizon = horizon();
    show();
  });

  const chips = all(".chips button");
  const hide = (indices) => {
    state.hidden = new Set(indices);
    chips.forEach((chip, index) => chip.setAttribute("aria-pressed", !state.hidden.has(index)));
    show();
  };
  chips.forEach((chip, index) => {
    const others = [...chips.keys()].filter((other) => other !== index);
    chip.addEventListener("click", ({ detail: clicks }) => {
      const hiddenOthers = others.filter((other) => state.hidden.has(other));
      if (clicks === 2) hide(hiddenOthers.length === others.length ? [] : others);
      else hide(state.hidden.has(index) ? hiddenOthers : [...hiddenOthers, index]);
    });
  });

  const kinds = new Set(runs.flatMap((run) => run.marks.map((mark) => mark.kind)));
  if (runs.some((run) => run.branches.length)) kinds.add("branch");
  if (runs.some((run) => run.until !== null)) kinds.add("trunk");
  for (const entry of all("[data-kind]")) entry.hidden = !kinds.has(entry.dataset.kind);
}

function watchLinks() {
  for (const link of all('a[href^="#run-"]')) link.addEventListener("click", () => reveal(link.hash.slice(1)));
  for (const link of all("a[data-step]")) {
    const [run, step] = [runs[link.closest(".run").id.slice("run-".length)], Number(link.dataset.step)];
    link.addEventListener("click", () => {
      const [low, high] = [step - 100, step + 100].map(placeOn(run));
      if (low < high) show([Math.max(low, state.whole[0]), Math.min(high, state.whole[1])]);
    });
  }
}

// A click on a heading sorts the runs, and a second one reverses them. Empty cells stay last.
function watchTable() {
  const [body, headings] = [document.querySelector("#runs tbody"), all("#runs th")];
  headings.forEach((heading, column) =>
    heading.addEventListener("click", () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      const value = ({ cells }) => cells[column].dataset.value ?? cells[column].textContent;
      const order = (a, b) => a - b || a.localeCompare(b, "en", { numeric: true });
      const missing = (row) => ["", "nan"].includes(value(row));
      body.append(...[...body.rows].sort((a, b) => missing(a) - missing(b) || sign * order(value(a), value(b))));
      headings.forEach((other) => (other.ariaSort = null));
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
    }),
  );
}

watchTable();
watchLinks();
watchControls();
useAxis("steps").then(() => {
  watchCharts();
  document.body.dataset.ready = "true";
});
