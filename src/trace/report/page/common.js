// The report's data, and what all parts of the page use to show it.

const $ = (id) => document.getElementById(id);
const report = JSON.parse($("data").textContent);
const { profile, runs } = report;

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const unitPower = (value) => Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 6);
const count = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 9 });
const counted = (value, noun, nouns = `${noun}s`) =>
  `${count(value)} ${value === 1 ? noun : nouns}`;
const streamLabel = (name) => (name === "0x0" ? "null stream" : name);

// Halves round to the even digit, as they do in the output of `cuslab replay`.
function fixed(value, digits) {
  const scaled = value * 10 ** digits;
  const isHalf = scaled % 1 === 0.5 && (value * 2 ** (digits + 1)) % 1 === 0;
  return (isHalf ? (2 * Math.round(scaled / 2)) / 10 ** digits : value).toFixed(digits);
}

// The first of the items that have the highest score.
const best = (items, score) =>
  items.reduce((top, item) => (score(item) > score(top) ? item : top), items[0]);

function bytes(value, digits = 2) {
  const power = unitPower(value);
  return `${fixed(value / 1024 ** power, power === 0 ? 0 : digits)} ${UNITS[power]}`;
}

// Beyond 2^53 a number here is not exact.
function exactBytes(value) {
  const adds = value >= 1024 && Number.isSafeInteger(value);
  return adds ? `${bytes(value)} (${count(value)} bytes)` : bytes(value);
}

function percent(part, whole) {
  const share = (100 * part) / whole;
  return share > 0 && share < 0.1 ? "<0.1%" : `${share.toFixed(1)}%`;
}

const timesLive = (held) => `${fixed(held / profile.peak.bytes, 3)}×`;

// Children that are strings become text nodes, so nothing is ever parsed as markup.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// The value of a colour in style.css, in the present scheme.
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// A label behind a patch of its colour.
function keyed(colourName, label, shape = "") {
  const swatch = html("span", { class: `swatch ${shape}` });
  swatch.style.background = `var(--${colourName})`;
  return html("span", {}, swatch, label);
}

// The default strategy is the last, and gets the first colour.
const runColour = (run) => `series-${runs.length - 1 - runs.indexOf(run)}`;
// First-fit often holds what the default does, which then shows between the dashes.
const runShape = (run) => (run === runs[0] ? "line dashed" : "line");

const STREAM_COLOURS = 6;

function streamColour(name) {
  const rank = profile.streams.findIndex((stream) => stream.name === name);
  return rank < 0 || rank >= STREAM_COLOURS ? "series-rest" : `series-${rank}`;
}

// `event` need only have `clientX` and `clientY`.
function showTooltip(event, title, lines) {
  const tooltip = $("tooltip");
  tooltip.replaceChildren(html("strong", {}, title), ...lines.map((line) => html("div", {}, line)));
  tooltip.hidden = false;
  const beside = (at, extent, room) =>
    `${Math.max(at + 24 + extent < room ? at + 16 : at - 16 - extent, 8)}px`;
  const { clientWidth, clientHeight } = document.documentElement;
  tooltip.style.left = beside(event.clientX, tooltip.offsetWidth, clientWidth);
  tooltip.style.top = beside(event.clientY, tooltip.offsetHeight, clientHeight);
}

function hideTooltip() {
  $("tooltip").hidden = true;
}
