// The peak, the sizes and the recommended settings.

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

function table(headings, rows) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  const body = html("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return html("table", {}, html("thead", {}, row("th", headings)), body);
}

// Two cells: a share in figures, and as a bar that is full at `longest`.
function share(part, whole, longest = whole, colourName = "series-0") {
  const bar = html("div", { class: "bar" });
  bar.style.width = part > 0 ? `max(1px, ${((100 * part) / longest).toFixed(2)}%)` : "0";
  bar.style.background = `var(--${colourName})`;
  return [percent(part, whole), bar];
}

function showPeak() {
  const { peak } = profile;
  const total = (group) => group.size * group.blocks;
  const otherBlocks = peak.blocks - sum(peak.groups, (group) => group.blocks);
  const otherBytes = peak.bytes - sum(peak.groups, total);
  const longest = Math.max(total(peak.groups[0]), otherBytes);
  const rows = peak.groups.map((group) => [
    html(
      "span",
      { title: exactBytes(group.size) },
      `${count(group.blocks)} × ${bytes(group.size)}`,
    ),
    bytes(total(group)),
    ...share(total(group), peak.bytes, longest, streamColour(group.stream)),
    streamLabel(group.stream),
    count(group.since + 1),
    group.kept === group.blocks ? "all" : group.kept === 0 ? "none" : count(group.kept),
  ]);
  if (otherBlocks > 0) {
    const bar = share(otherBytes, peak.bytes, longest, "kept");
    rows.push([counted(otherBlocks, "other"), bytes(otherBytes), ...bar, "", "", ""]);
  }
  const headings = [
    "Blocks",
    "Total",
    "Share",
    "",
    "Stream",
    "Oldest from allocation",
    "Kept to the end",
  ];
  $("peak").append(table(headings, rows));
  $("peak-note").append(
    `At allocation ${count(peak.time + 1)} the program has ${exactBytes(peak.bytes)} live in ` +
      `${counted(peak.blocks, "block")}. Blocks of one size and stream are listed together.`,
  );
}

function showStreams() {
  const { streams, peak } = profile;
  const row = (label, colourName, live, allocations) => [
    keyed(colourName, label),
    bytes(live),
    ...share(live, peak.bytes, peak.bytes, colourName),
    count(allocations),
  ];
  const rows = streams.map(({ name, bytes_at_peak, allocations }) =>
    row(streamLabel(name), streamColour(name), bytes_at_peak, allocations),
  );
  const others = profile.stream_count - streams.length;
  if (others > 0) {
    const live = peak.bytes - sum(streams, (stream) => stream.bytes_at_peak);
    const allocations = profile.allocations - sum(streams, (stream) => stream.allocations);
    rows.push(row(counted(others, "other"), "series-rest", live, allocations));
  }
  $("streams").append(
    table(["Stream", "Live at the peak", "Share", "", "Allocations in all"], rows),
  );
}

function showSizes() {
  const { sizes, allocations } = profile;
  const allBytes = sum(sizes, (size) => size.bytes);
  const most = (key) => Math.max(...sizes.map((size) => size[key]));
  const rows = sizes.map((size) => [
    bytes(2 ** size.power, 0),
    count(size.requests),
    ...share(size.requests, allocations, most("requests")),
    ...share(size.bytes, allBytes, most("bytes"), "series-1"),
  ]);
  $("sizes").append(table(["Up to", "Requests", "Of all requests", "", "Of all bytes", ""], rows));
}

function showStrategies() {
  const cells = ({ peak_held_bytes: held, first_pass_held_bytes: first, driver_allocations }) => [
    bytes(first),
    html("span", { title: exactBytes(held) }, bytes(held)),
    timesLive(held),
    count(driver_allocations),
  ];
  const rows = runs.map((run) => [
    keyed(runColour(run), run.name, runShape(run)),
    ...(run.figures ? cells(run.figures) : ["", "failed", "", ""]),
  ]);
  const headings = [
    "Strategy",
    "Held in the first pass",
    "Peak held",
    "Held / live",
    "Driver allocations",
  ];
  $("strategies").append(table(headings, rows));
}

const PURPOSES = {
  reserve: [
    "If the GPU is yours",
    "Take the memory at start-up, so that requests need not call the driver.",
  ],
  slack: [
    "If you share the GPU",
    "Stay near the live bytes by moving pages. No request fails because of it.",
  ],
  limit: [
    "If you have a budget",
    "The tightest limit tried that finishes. Add room for larger inputs.",
  ],
};

function adviceCard(key, offer) {
  const [title, purpose] = PURPOSES[key];
  const heading = [html("h3", {}, title), html("p", { class: "note" }, purpose)];
  const body = offer.Ok
    ? describeChoice(offer.Ok)
    : [html("p", {}, `No ${key} is recommended: ${offer.Err}.`)];
  return html("article", { id: `advice-${key}` }, ...heading, ...body);
}

function describeChoice({ variable, calls, figures }) {
  const [strategy, setting] = variable.split(",");
  const held = figures.peak_held_bytes;
  const plain = runs.find((run) => run.name === report.advice.strategy).figures.peak_held_bytes;
  const flags = [strategy, setting].map((pair) => `--${pair.replace("=", " ")}`);
  const verdict =
    `Holds ${bytes(held)}, ${timesLive(held)} the live bytes, with ` +
    `${counted(figures.driver_allocations, "driver allocation")} after start-up and ` +
    `${counted(figures.page_moves, "page move")}.` +
    (setting.startsWith("slack") && held >= plain ? " On this trace it saves nothing." : "");
  const replay = `cuslab replay TRACE --simulate --passes ${report.passes} ${flags.join(" ")}`;
  return [
    html("p", { class: "verdict" }, verdict),
    html("pre", {}, ["Pool::builder()", ...calls, ".build(&ctx)?"].join("\n    ")),
    html("pre", {}, `CUSLAB=${strategy},`, html("wbr", {}), setting),
    html("details", { class: "note" }, html("summary", {}, "Check it"), html("pre", {}, replay)),
  ];
}

function showAdvice() {
  const { advice, passes } = report;
  if (!advice) {
    return $("advice-note").append(
      "No strategy finishes this trace on the simulated device, so there is no setting to recommend.",
    );
  }
  const margin = `${advice.worthwhile_percent}%`;
  const usual = runs.at(-1);
  let reason = `It is the default and the fastest, and no other strategy holds ${margin} less.`;
  if (advice.strategy !== usual.name) {
    reason = usual.figures
      ? `It holds at least ${margin} less than ${usual.name}, the default, which is faster.`
      : `The default, ${usual.name}, does not finish.`;
  }
  $("advice-note").append("Use ", html("strong", {}, advice.strategy), `. ${reason}`);
  $("advice").append(...Object.keys(PURPOSES).map((key) => adviceCard(key, advice[key])));
  $("replay-note").append(
    `Each row and each setting is a simulated replay of ${counted(passes, "pass", "passes")} over ` +
      "the trace; the charts show the first pass. A page move is several driver calls. On a GPU, busy " +
      "streams keep freed blocks from each other for longer, so a pool may hold more or wait.",
  );
}
