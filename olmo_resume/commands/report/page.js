"use strict";

const BUCKETS = 1000; // About one for each pixel across.
const SYMBOLS = {
  resume: "triangle-right",
  change: "diamond",
  rollback: "triangle-left",
  spike: "triangle-down",
  "non-finite": "x",
};
const runs = JSON.parse(document.getElementById("plots").textContent);
const charts = [...document.querySelectorAll(".chart")];
const style = getComputedStyle(document.documentElement);
const color = (name) => style.getPropertyValue(`--${name === "non-finite" ? "spike" : name}`).trim();
// Plotly reads some HTML in its labels, and names and settings are the user's text.
const plain = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
const bytes = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

let extent = [Infinity, -Infinity];
for (const run of runs) {
  for (const curve of [run.lines, ...run.branches].flatMap(Object.values)) {
    curve.x = new Int32Array(bytes(curve.x).buffer);
    curve.y = new Float32Array(bytes(curve.y).buffer);
    if (curve.x.length) {
      extent = [Math.min(extent[0], curve.x[0]), Math.max(extent[1], curve.x.at(-1))];
    }
  }
  const { x, y } = run.lines.ce;
  y.forEach((value, i) => {
    if (!Number.isFinite(value) && (i === 0 || Number.isFinite(y[i - 1]))) {
      run.marks.push({ kind: "non-finite", step: x[i], text: `The loss is ${value}` });
    }
  });
}
const margin = Math.max((extent[1] - extent[0]) / 100, 1);
const whole = extent[0] <= extent[1] ? [extent[0] - margin, extent[1] + margin] : [0, 1];
let view = whole;

// The lowest and highest point of each bucket in view, so that no spike falls between pixels.
function thin({ x, y }, points) {
  const width = (view[1] - view[0]) / BUCKETS;
  const bucket = (i) => Math.floor((x[i] - view[0]) / width);
  for (let i = 0; i < x.length; ) {
    if (x[i + 1] < view[0] || x[i - 1] > view[1]) {
      i++;
      continue;
    }
    let [low, high] = [i, i];
    for (const first = bucket(i); i < x.length && bucket(i) === first; i++) {
      if (!Number.isFinite(y[i])) continue;
      if (y[i] < y[low] || !Number.isFinite(y[low])) low = i;
      if (y[i] > y[high] || !Number.isFinite(y[high])) high = i;
    }
    for (const j of new Set([Math.min(low, high), Math.max(low, high)])) {
      points.x.push(x[j]);
      points.y.push(Number.isFinite(y[j]) ? y[j] : null);
    }
  }
  points.x.push(null);
  points.y.push(null);
  return points;
}

function line(curves, name, colorName) {
  return {
    ...curves.reduce((points, curve) => thin(curve, points), { x: [], y: [] }),
    mode: curves.length === 1 && curves[0].x.length === 1 ? "markers" : "lines",
    meta: plain(name),
    line: { color: color(colorName), width: 1.3, simplify: false },
    hovertemplate: "%{meta}<br>step %{x:,}: %{y:.5g}<extra></extra>",
  };
}

// A faint rule through the chart for each event, and a symbol above it.
function marks(kind, withSymbols) {
  const found = runs.flatMap((run, index) =>
    run.marks
      .filter((mark) => mark.kind === kind && view[0] <= mark.step && mark.step <= view[1])
      .map((mark) => ({ ...mark, run: run.name, target: `spike-${index}-${mark.number}` })),
  );
  if (!found.length) return [];
  const height = kind === "resume" || kind === "rollback" ? 0.92 : 0.975;
  const rules = {
    x: found.flatMap((mark) => [mark.step, mark.step, null]),
    y: found.flatMap(() => [0, withSymbols ? height : 1, null]),
    yaxis: "y2",
    mode: "lines",
    line: { color: color(kind), width: 1, dash: "3px,3px" },
    opacity: 0.45,
    hoverinfo: "skip",
  };
  const symbols = {
    name: kind,
    x: found.map((mark) => mark.step),
    y: found.map(() => height),
    yaxis: "y2",
    mode: "markers",
    marker: { color: color(kind), symbol: SYMBOLS[kind], size: 10 },
    cliponaxis: false,
    customdata: found.map((mark) => mark.target),
    text: found.map((m) => `${plain(m.run)}: ${kind} at step ${m.step}<br>${plain(m.text.slice(0, 160))}`),
    hoverinfo: "text",
  };
  // Hundreds of rules would hide the curve.
  return [...(found.length <= 50 ? [rules] : []), ...(withSymbols ? [symbols] : [])];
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

function drawSources(chart) {
  const { run, figure } = chart.dataset;
  const stacked = figure === "share";
  const lines = runs[run].sources.map((source, index) => ({
    ...source[figure],
    name: plain(source.name),
    mode: source[figure].x.length === 1 ? "markers" : "lines",
    // The golden angle keeps any number of neighbours apart.
    line: { color: `hsl(${Math.round(220 + 137.5 * index) % 360},65%,48%)`, width: stacked ? 0.5 : 1.3 },
    ...(stacked && { stackgroup: "mix" }),
    hovertemplate: `step %{x:,}: %{y:${stacked ? ".1%" : ".5g"}}`,
  }));
  const axis = { gridcolor: color("rule"), zeroline: false };
  const type = chart.parentElement.querySelector("input").checked ? "log" : "linear";
  return Plotly.react(
    chart,
    lines,
    {
      margin: { l: 48, r: 6, t: 6, b: 20 },
      font: { family: getComputedStyle(chart).fontFamily, size: 11, color: color("quiet") },
      showlegend: true,
      xaxis: { ...axis, range: [...view] },
      yaxis: { ...axis, type, fixedrange: true, ...(stacked && { range: [0, 1], tickformat: ".0%" }) },
      plot_bgcolor: "rgba(0,0,0,0)",
    },
    { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false },
  );
}

function draw(chart) {
  if (chart.dataset.figure) return drawSources(chart);
  const main = chart.id === "ce";
  const log = chart.parentElement.querySelector("input").checked;
  const branches = (run) => run.branches.map((branch) => branch[chart.id]).filter(Boolean);
  const logged = runs.some((run) => run.lines[chart.id].x.length);
  const lines = runs
    .flatMap((run, index) => [
      line([run.lines[chart.id]], run.name, `run${index % 6}`),
      line(branches(run), `${run.name}, abandoned`, "branch"),
    ])
    .reverse(); // The first run is drawn on top.
  const axis = { gridcolor: color("rule"), zeroline: false };
  return Plotly.react(
    chart,
    [...lines, ...Object.keys(SYMBOLS).flatMap((kind) => marks(kind, main))],
    {
      margin: { l: 48, r: 6, t: 6, b: main ? 34 : 20 },
      font: { family: getComputedStyle(chart).fontFamily, size: 11, color: color("quiet") },
      showlegend: false,
      hovermode: "closest",
      xaxis: { ...axis, range: [...view], title: { text: main ? "step" : "", standoff: 4 } },
      yaxis: {
        ...axis,
        type: log ? "log" : "linear",
        domain: [0, main ? 0.88 : 1],
        fixedrange: true,
        visible: logged,
        automargin: true,
        ...(log && logTicks(lines)),
        minorloglabels: "complete",
        tickformat: chart.id === "speed" ? ".3~s" : ".3~g",
      },
      yaxis2: { range: [0, 1], fixedrange: true, visible: false },
      plot_bgcolor: "rgba(0,0,0,0)",
      annotations: logged ? [] : [{ text: "Not logged", showarrow: false, xref: "paper", yref: "paper" }],
    },
    { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false },
  );
}

function show(range) {
  view = range;
  return Promise.all(charts.map(draw));
}

show(whole).then(() => {
  for (const chart of charts) {
    chart.parentElement.querySelector("input").addEventListener("change", () => draw(chart));
    chart.on("plotly_relayout", (change) => {
      if (change["xaxis.autorange"]) show(whole);
      else if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) {
        show([...chart.layout.xaxis.range]);
      }
    });
    chart.on("plotly_click", ({ points: [point] }) => {
      if (chart.dataset.figure || point.data.name !== "spike") return;
      document.getElementById(point.customdata).open = true;
      location.hash = point.customdata;
    });
  }
  for (const link of document.querySelectorAll("a[data-step]")) {
    const step = Number(link.dataset.step);
    const range = [Math.max(step - 100, whole[0]), Math.min(step + 100, whole[1])];
    link.addEventListener("click", () => show(range));
  }
  document.body.dataset.ready = "true";
});
