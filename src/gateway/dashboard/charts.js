"use strict";

// Elements. Strings become text nodes, so nothing from the data is ever parsed as markup.

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function svg(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

// Figures.

const UNKNOWN = "unknown";
const known = Number.isFinite;
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const bytePower = (value) => Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));

function number(value, unit = "") {
  if (!known(value)) return UNKNOWN;
  const digits = Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en-US", digits) + (unit && unit !== "%" ? " " : "") + unit;
}

/** The divisor and the unit's name that suit values of about this size. */
function scaled(size, unit) {
  if (unit === "B" || unit === "B/s") return [1024 ** bytePower(size), BYTE_UNITS[bytePower(size)] + unit.slice(1)];
  return unit === "s" && size < 1 ? [0.001, "ms"] : [1, unit];
}

function quantity(value, unit) {
  if (!known(value)) return UNKNOWN;
  const [divisor, name] = scaled(value, unit);
  return number(value / divisor, name);
}

function duration(seconds) {
  if (!known(seconds)) return UNKNOWN;
  const whole = Math.max(0, Math.round(seconds));
  const [days, hours, minutes] = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60].map(Math.floor);
  if (days) return `${days} d ${hours} h`;
  if (hours) return `${hours} h ${minutes} min`;
  return minutes ? `${minutes} min` : `${whole} s`;
}

const TIME = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAY = { month: "short", day: "numeric" };
const CLOCKS = {
  second: { ...TIME, second: "2-digit" },
  minute: TIME,
  day: { ...DAY, ...TIME },
  logged: { ...DAY, ...TIME, second: "2-digit" },
  full: { ...DAY, ...TIME, year: "numeric" },
};
const zone = { asked: null, name: null, formats: null };

/** Times are shown in the supervisor's zone, since those in its own texts are. */
function useZone(asked) {
  if (asked === zone.asked) return;
  const formatsIn = (timeZone) => Object.fromEntries(
    Object.entries(CLOCKS).map(([kind, options]) => [kind, new Intl.DateTimeFormat(undefined, { ...options, timeZone })]),
  );
  try {
    Object.assign(zone, { asked, name: asked.replace(/^[+-]/, "UTC$&"), formats: formatsIn(asked) });
  } catch {
    Object.assign(zone, { asked, name: "UTC", formats: formatsIn("UTC") });
  }
}

const clock = (time, kind) => (known(time) ? zone.formats[kind].format(time * 1000) : UNKNOWN);
const clockFor = (span) => (span < 600 ? "second" : span < 86400 ? "minute" : "day");

// Charts.

const CHARTS = [
  { title: "Output tokens", unit: "tokens/s", series: { tokens_out: "" } },
  { title: "Input tokens", unit: "tokens/s", series: { tokens_in: "" } },
  { title: "Requests", unit: "req/s", series: { requests: "requests", errors: "errors" } },
  { title: "Time to first token", unit: "s", series: { first_token: "" } },
  { title: "GPU use", unit: "%", top: 100, series: { gpu_use: "" } },
  { title: "GPU memory", unit: "B", series: { gpu_memory: "" } },
  { title: "GPU power", unit: "W", series: { gpu_power: "" } },
  { title: "GPU temperature", unit: "°C", series: { gpu_temperature: "" } },
  { title: "Load", unit: "requests", series: { in_flight: "in flight", queued: "queued" } },
  { title: "CPU", unit: "cores", series: { cpu: "in use" } },
  { title: "Memory and disk", unit: "B", series: { memory: "memory", disk: "disk" } },
  { title: "Network", unit: "B/s", series: { network_in: "in", network_out: "out" } },
];

/** The series called `name` or `name/LABEL`. A label may itself hold slashes. */
function seriesOf(history, name) {
  return Object.entries(history.series)
    .filter(([key]) => key === name || key.startsWith(`${name}/`))
    .map(([key, values]) => ({ label: key.slice(name.length + 1), values }));
}

function linesOf(history, spec) {
  return Object.entries(spec.series).flatMap(([name, word]) => {
    const found = seriesOf(history, name).filter(({ values }) => values.some(known));
    return found.map(({ label, values }) => ({
      label: word && found.length === 1 ? word : [label, word].filter(Boolean).join(" "),
      values,
    }));
  });
}

/** A round step that reaches `top` in at most four. */
function roundStep(top) {
  const power = 10 ** Math.floor(Math.log10(top / 4));
  return power * [1, 2, 2.5, 5, 10].find((factor) => factor * power * 4 >= top * 0.999999);
}

/** The unbroken stretches of a series, as points. A missing value ends a stretch. */
function stretches(times, values, first, x, y) {
  const all = [[]];
  for (let i = first; i < times.length; i++) {
    if (known(values[i])) all.at(-1).push([x(times[i]).toFixed(1), y(values[i]).toFixed(1)]);
    else all.push([]);
  }
  return all.filter((points) => points.length);
}

class Chart {
  constructor(spec, parent) {
    this.spec = spec;
    this.note = el("small");
    this.plot = svg("svg", { role: "img", "aria-label": `${spec.title} over time` });
    this.legend = el("ul", "legend");
    const heading = el("figcaption", "heading", el("h3", "", spec.title), this.note);
    this.card = el("figure", "card chart", heading, this.plot, this.legend);
    this.pointer = null;
    for (const name of ["pointerdown", "pointermove"]) {
      this.plot.addEventListener(name, (event) => this.point(event.clientX - this.plot.getBoundingClientRect().left));
    }
    // A finger leaves as soon as it has tapped, so its point stays until it touches something else.
    this.plot.addEventListener("pointerleave", (event) => event.pointerType !== "touch" && this.point(null));
    addEventListener("pointerdown", ({ target }) => this.pointer !== null && !this.plot.contains(target) && this.point(null), true);
    parent.append(this.card);
  }

  load(history) {
    this.times = history.times;
    this.lines = linesOf(history, this.spec);
    this.card.hidden = !this.lines.length;
  }

  /** Draws the last `range` seconds at the size that the page gives it, so that text is never stretched. */
  draw(range) {
    if (this.card.hidden) return;
    const { times, lines, spec } = this;
    const { width, height } = this.plot.getBoundingClientRect();
    const [left, right, top, bottom] = [38, width - 2, 8, height - 20];
    const end = times.at(-1);
    const span = Math.max(10, Math.min(range, end - times[0]));
    this.first = times.findIndex((time) => time >= end - span);

    const highest = (most, { values }) => values.slice(this.first).reduce((a, b) => Math.max(a, b ?? 0), most);
    const peak = lines.reduce(highest, spec.top ?? 0) || 1;
    const [divisor, unit] = scaled(peak, spec.unit);
    const step = roundStep(peak / divisor);
    const steps = Math.ceil(peak / divisor / step);
    const x = (time) => right - ((end - time) / span) * (right - left);
    const y = (value) => bottom - (value / divisor / (step * steps)) * (bottom - top);

    const parts = [];
    for (let i = 0; i <= steps; i++) {
      const [value, at] = [i * step, y(i * step * divisor)];
      const label = value >= 1e4 ? number(value / 1e3) + "k" : number(value);
      parts.push(svg("line", { x1: left, x2: right, y1: at, y2: at }));
      parts.push(svg("text", { x: left - 6, y: at + 3, "text-anchor": "end" }, label));
    }
    ["start", "middle", "end"].forEach((anchor, i) => {
      const time = end - span * (1 - i / 2);
      parts.push(svg("text", { x: x(time), y: height - 4, "text-anchor": anchor }, clock(time, clockFor(span))));
    });
    lines.forEach((line, i) => {
      line.color = `var(--s${i % 8})`;
      const runs = stretches(times, line.values, this.first, x, y);
      const path = (kind, shape) => {
        return styled(svg("path", { class: kind, d: runs.map(shape).join("") }), { color: line.color });
      };
      if (lines.length <= 2) {
        parts.push(path("area", (run) => `M${run[0][0]},${bottom}L${run.join("L")}V${bottom}Z`));
      }
      parts.push(path("trace", (run) => `M${run.join("L")}`));
      // One or two samples by themselves make no line that could be seen.
      for (const [cx, cy] of runs.filter((run) => run.length <= 2).flat()) {
        parts.push(styled(svg("circle", { class: "lone", cx, cy, r: 3 }), { fill: line.color }));
      }
    });
    this.cursor = svg("line", { class: "cursor", y1: top, y2: bottom });
    this.plot.replaceChildren(...parts, this.cursor);
    Object.assign(this, { x, unit });
    this.point(this.pointer);
  }

  /** Puts in the legend the values nearest the pointer, or else the latest. Gaps are skipped. */
  point(pointer) {
    this.pointer = pointer;
    const { times, x } = this;
    const pointing = pointer !== null;
    const distance = (i) => Math.abs(x(times[i]) - (pointer ?? x(times.at(-1))));
    let at = times.length - 1;
    let nearest = Infinity;
    for (let i = this.first; i < times.length; i++) {
      if (distance(i) > nearest || !this.lines.some(({ values }) => known(values[i]))) continue;
      nearest = distance(i);
      at = i;
    }
    for (const name of ["x1", "x2"]) this.cursor.setAttribute(name, x(times[at]));
    this.cursor.style.display = pointing ? "" : "none";
    const isLong = times.at(-1) - times[this.first] >= 86400;
    const when = clock(times[at], isLong ? "day" : "second");
    this.note.textContent = pointing ? when : at < times.length - 1 ? `${this.unit}, last at ${when}` : this.unit;
    const unit = this.spec.unit === "requests" ? "" : this.spec.unit;
    const entry = ({ label, values, color }) =>
      el("li", "", styled(el("i"), { background: color }), label, el("b", "", quantity(values[at], unit)));
    this.legend.replaceChildren(...this.lines.map(entry));
  }
}

// The timeline of jobs. They share one scale, so a handover shows as an overlap.

const seconds = (stamp) => (stamp ? Date.parse(stamp) / 1000 : null);

function phasesOf(job, now) {
  const marks = [["queued", job.submitted_at], ["loading", job.started_at], ["serving", job.ready_at]]
    .map(([name, stamp]) => ({ name, from: seconds(stamp) }))
    .filter(({ from }) => known(from));
  // Until a job has ended, its `ends_at` is only a forecast.
  const end = job.state === "ended" ? Math.min(now, seconds(job.ends_at) ?? marks.at(-1).from) : now;
  return marks.map((mark, i) => ({ ...mark, to: Math.max(mark.from, marks[i + 1]?.from ?? end) }));
}

/** The jobs' rows, and the axis that goes below them. */
function timeline(jobs, now) {
  if (!jobs.length) return { rows: [], axis: [] };
  const phases = jobs.map((job) => phasesOf(job, now));
  const start = Math.min(...phases.flat().map(({ from }) => from));
  const span = Math.max(1, ...phases.flat().map(({ to }) => to - start));
  const share = (length) => `${(100 * length) / span}%`;
  const rows = jobs.map((job, i) => {
    const track = el("div", "track");
    for (const { name, from, to } of phases[i]) {
      const bar = styled(el("i", name), { left: share(from - start), width: share(to - from) });
      bar.title = `${name} for ${duration(to - from)}`;
      track.append(bar);
    }
    track.setAttribute("role", "img");
    track.setAttribute("aria-label", [...track.children].map((bar) => bar.title).join(", "));
    const about = [job.nodes?.join(", ") || job.node, job.gpus && `${job.gpus} × ${job.gpu ?? "GPU"}`, job.reason].filter(Boolean).join(" · ");
    const id = job.id?.split(";")[0] ?? job.name;
    return el("div", "job", el("p", "", el("b", "", id), ` ${job.state}`, el("small", "", about)), track);
  });
  const ticks = [0, 0.5, 1].map((part) => el("time", "", clock(start + span * part, clockFor(span))));
  // Newest first: after many handovers the list scrolls, and the running job must stay in view.
  return { rows: rows.reverse(), axis: [el("span"), el("div", "scale", ...ticks)] };
}
