"use strict";
// The numbers behind the charts. A curve has rising steps in `x`, and values in `y`.

const runs = JSON.parse(document.getElementById("plots").textContent);
const bytes = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

function unpack(curve) {
  curve.x = new Int32Array(bytes(curve.x).buffer);
  curve.y = new Float32Array(bytes(curve.y).buffer);
  if (curve.means) unpack(curve.means);
}

// How many of the rising numbers are at most this one.
function countUpTo(numbers, limit) {
  let [low, high] = [0, numbers.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (numbers[middle] <= limit) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Beyond its ends, the line goes straight on.
function interpolate({ x, y }, step) {
  if (x.length === 1) return (y[0] * step) / (x[0] || 1);
  const i = Math.min(Math.max(countUpTo(x, step), 1), x.length - 1);
  return y[i - 1] + ((y[i] - y[i - 1]) * (step - x[i - 1])) / (x[i] - x[i - 1]);
}

// A track is a run, or one of its abandoned branches. It goes on from `parent` after step `from`.
function position(track, axis, step) {
  if (axis === "steps") return step;
  const { parent, from } = track;
  if (parent && step <= from && parent.axes[axis]) return position(parent, axis, step);
  if (!track.axes[axis]) return NaN;
  const before = axis === "time" && parent ? position(parent, axis, from) || 0 : 0;
  return before + interpolate(track.axes[axis], step);
}

const upTo = ({ x, y }, step) => ({ x: x.slice(0, countUpTo(x, step)), y: y.slice(0, countUpTo(x, step)) });

// The last point that a cooldown shares with its trunk, which may in turn be of an earlier trunk.
function forkPoint(run, curveOf) {
  const curve = run.fork && curveOf(run.parent);
  const i = curve ? countUpTo(curve.x, run.from) - 1 : -1;
  return i < 0 ? null : { step: curve.x[i], value: curve.y[i] };
}

function after(point, curve) {
  if (!point || curve.x[0] <= point.step) return curve;
  return { ...curve, x: Int32Array.of(point.step, ...curve.x), y: Float32Array.of(point.value, ...curve.y) };
}

function rawCurve(run, id) {
  const curve = run.lines[id];
  if (!curve || id.endsWith("-variance")) return curve; // A variance begins a window later.
  curve.joined ??= after(forkPoint(run, (trunk) => rawCurve(trunk, id)), curve);
  return curve.joined;
}

// An exponential average over about `horizon` steps. A cooldown's goes on from its trunk's.
function smoothCurve(run, id, horizon) {
  const curve = run.lines[id];
  if (!curve) return null;
  if (curve.smoothed?.horizon === horizon) return curve.smoothed;
  const { x, y } = curve.means ?? curve;
  const start = forkPoint(run, (trunk) => smoothCurve(trunk, id, horizon));
  const goesOn = start && Number.isFinite(start.value);
  let [sum, weight, last] = goesOn ? [start.value, 1, start.step] : [0, 0, x[0] - (x[1] - x[0] || 1)];
  const averages = y.map((value, i) => {
    if (!Number.isFinite(value)) return NaN;
    const kept = Math.exp((last - x[i]) / horizon);
    [sum, weight, last] = [kept * sum + (1 - kept) * value, kept * weight + 1 - kept, x[i]];
    return sum / weight;
  });
  curve.smoothed = { ...after(start, { x, y: averages }), horizon };
  return curve.smoothed;
}

// Adds to `points` the lowest and highest of each bucket in view, so that no spike falls between pixels.
function thin({ x: steps, y }, place, view, buckets, points) {
  const x = Float64Array.from(steps, place);
  const width = (view[1] - view[0]) / buckets;
  const bucket = (i) => Math.floor((x[i] - view[0]) / width);
  const end = Number.isFinite(x[0]) ? Math.min(countUpTo(x, view[1]) + 1, x.length) : 0;
  for (let i = Math.max(countUpTo(x, view[0]) - 1, 0); i < end; ) {
    let [low, high] = [i, i];
    for (const first = bucket(i++); i < end && bucket(i) === first; i++) {
      if (!Number.isFinite(y[i])) continue;
      if (y[i] < y[low] || !Number.isFinite(y[low])) low = i;
      if (y[i] > y[high] || !Number.isFinite(y[high])) high = i;
    }
    for (const j of new Set([Math.min(low, high), Math.max(low, high)])) {
      points.x.push(x[j]);
      points.y.push(Number.isFinite(y[j]) ? y[j] : null);
      points.customdata.push(steps[j]);
    }
  }
  for (const column of Object.values(points)) column.push(null);
  return points;
}

for (const run of runs) {
  const tracks = [run, ...run.branches];
  [...tracks.flatMap((track) => Object.values(track.lines)), ...Object.values(run.sections).flat()].forEach(unpack);
  if (run.fork) [run.parent, run.from] = [runs[run.fork.trunk], run.fork.step];
  for (const branch of run.branches) {
    [branch.parent, branch.from] = [run, Math.min(...Object.values(branch.lines).map(({ x }) => x[0])) - 1];
  }
  // A trunk that was not asked for is drawn only as far as it is needed.
  for (const [id, curve] of run.until === null ? [] : Object.entries(run.lines)) {
    run.lines[id] = { ...upTo(curve, run.until), means: curve.means && upTo(curve.means, run.until) };
  }
  const { x, y } = run.lines.ce ?? { y: [] };
  y.forEach((value, i) => {
    if (!Number.isFinite(value) && (i === 0 || Number.isFinite(y[i - 1]))) {
      run.marks.push({ kind: "non-finite", step: x[i], text: `The loss is ${value}` });
    }
  });
}
