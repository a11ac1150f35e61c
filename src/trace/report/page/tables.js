// The peak, the streams, the sizes and the strategies.

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

function table(headings, rows) {
  // In a narrow window, each cell shows its heading beside it.
  const cell = (tag) => (content, column) => html(tag, { "data-heading": headings[column] }, content);
  const row = (tag, cells) => html("tr", {}, ...cells.map(cell(tag)));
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
      `${counted(peak.blocks, "block")}.`,
  );
}

function showStreams() {
  const { streams, peak } = profile;
  const row = (label, colourName, ownPeak, largest, live, allocations) => [
    keyed(colourName, label),
    ownPeak,
    largest,
    bytes(live),
    ...share(live, peak.bytes, peak.bytes, colourName),
    count(allocations),
  ];
  const rows = streams.map(({ name, own_peak_bytes, largest_block, bytes_at_peak, allocations }) => {
    const [ownPeak, largest] = [bytes(own_peak_bytes), bytes(largest_block)];
    return row(streamLabel(name), streamColour(name), ownPeak, largest, bytes_at_peak, allocations);
  });
  const others = profile.stream_count - streams.length;
  if (others > 0) {
    const live = peak.bytes - sum(streams, (stream) => stream.bytes_at_peak);
    const allocations = profile.allocations - sum(streams, (stream) => stream.allocations);
    const ownPeak = `up to ${bytes(profile.other_streams_peak)}`;
    rows.push(row(counted(others, "other"), "series-rest", ownPeak, "", live, allocations));
  }
  const own = ["Stream", "Its own peak", "Largest block"];
  $("streams").append(table([...own, "Live at the peak", "Share", "", "Allocations"], rows));
  $("streams-section").hidden = false;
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
