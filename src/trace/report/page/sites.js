// Call sites, call stacks and the requests that failed.

const NO_FRAMES = "No frames";

// One line that says who made a request. `index` refers to `report.origins`, or is null.
function siteLabel(index) {
  const { site, label } = report.origins[index] ?? {};
  return [label && `“${label}”`, site].filter(Boolean).join(" at ") || NO_FRAMES;
}

// Says what the blocks with no call site are, and how to get their lines.
const explainNoFrames = () =>
  report.is_snapshot
    ? "PyTorch kept no call stack for these blocks. They were allocated before the history began, or " +
      "in a backward pass, whose thread has no Python frames, or with stacks turned off. To get " +
      'their lines, call torch.cuda.memory._record_memory_history(stacks="all") before you build the model.'
    : "These blocks came through the C ABI or the interposer, which do not know their caller. To tell " +
      "them apart, give them labels with cuslab_label, or allocate them through the Rust API.";

// The user's own frames come before those of libraries.
function callStack(index) {
  const { user = [], library = [], omitted = 0 } = report.origins[index] ?? {};
  const item = (kind) => (frame) => html("li", { class: kind }, frame);
  const more = omitted > 0 ? [`${counted(omitted, "frame")} not shown`] : [];
  const items = [...user.map(item("user")), ...[...library, ...more].map(item("library"))];
  return html("ul", { class: "stack" }, ...items);
}

function hasCallStack(index) {
  const { user = [], library = [] } = report.origins[index] ?? {};
  return user.length + library.length > 1;
}

// A call site that opens to show `contents`.
function openableSite(index, contents) {
  const label = html("span", { class: "site" }, siteLabel(index));
  return hasCallStack(index) ? html("details", {}, html("summary", {}, label), ...contents) : label;
}

function showSites() {
  const { listed, others, other_count } = report.sites;
  const { peak } = profile;
  if (report.origins.length === 0) {
    return $("sites-note").append(
      "This trace has no call sites. ",
      report.is_snapshot
        ? explainNoFrames()
        : "PyTorch's snapshots have them, and so do cuslab's own recordings of Rust programs.",
    );
  }
  const longest = Math.max(listed[0].bytes_at_peak, others.bytes_at_peak);
  const figures = (counts, colourName) => [
    bytes(counts.bytes_at_peak),
    ...share(counts.bytes_at_peak, peak.bytes, longest, colourName),
    count(counts.blocks_at_peak),
    bytes(counts.kept_bytes),
    count(counts.allocations),
    bytes(counts.bytes_in_all),
  ];
  const stack = ([index, live]) => [
    html("p", { class: "note" }, `${bytes(live)} at the peak came through:`),
    callStack(index),
  ];
  const rows = listed.map((site) => [
    openableSite(site.stacks[0][0], site.stacks.flatMap(stack)),
    ...figures(site),
  ]);
  if (other_count > 0) rows.push([counted(other_count, "other"), ...figures(others, "kept")]);
  const atPeak = ["Live at the peak", "Share", "", "Blocks"];
  const headings = ["Call site", ...atPeak, "Kept to the end", "Allocations", "Allocated in all"];
  $("sites").append(table(headings, rows));
  const holders = report.failures.listed.flatMap((failure) => failure.holders);
  const named = [...listed.map((site) => site.stacks[0]), ...holders];
  if (named.some(([index]) => siteLabel(index) === NO_FRAMES)) {
    $("no-frames").append(html("strong", {}, `${NO_FRAMES}: `), explainNoFrames());
  }
  $("sites-note").append(
    "A block's call site is the innermost line of your own code that led to it, or a library's " +
      "line if there is none. Open a call site to see its largest call stacks.",
  );
}

function failureVerdict({ size, live_bytes, graph_bytes, within_bytes, is_served }) {
  const memory = bytes(within_bytes);
  if (is_served) return `cuslab would have served it within ${memory}.`;
  if (size + live_bytes + graph_bytes > within_bytes) {
    return `No allocator could have served it within ${memory}.`;
  }
  return is_served === null
    ? `cuslab ran out of memory earlier, within ${memory}.`
    : `cuslab would not have served it within ${memory}.`;
}

function holdersTable({ holders, live_bytes, graph_bytes }) {
  const row = ([index, live]) => [
    openableSite(index, [callStack(index)]),
    bytes(live),
    percent(live, live_bytes + graph_bytes),
  ];
  return html("div", { class: "table holders" }, table(["Who held the most", "Bytes", "Share"], holders.map(row)));
}

function failureCard(failure) {
  const { number, time, size, live_bytes, graph_bytes, held_bytes, device_free_bytes } = failure;
  const { sentence, remedy, error, origin, holders, within_bytes } = failure;
  const state = [`${bytes(live_bytes)} was live`];
  if (graph_bytes > 0) state.push(`${bytes(graph_bytes)} in graphs`);
  if (held_bytes !== null && held_bytes >= live_bytes + graph_bytes) {
    state.push(`${bytes(held_bytes - live_bytes - graph_bytes)} cached`);
  }
  if (device_free_bytes !== null) state.push(`${bytes(device_free_bytes)} free on the device`);
  const request = `Request ${count(number)}: ${bytes(size)} refused after ${counted(time, "allocation")}.`;
  const parts = [
    html("h3", { class: "cause" }, sentence),
    html("p", {}, `${request} ${new Intl.ListFormat("en").format(state)}.`),
    origin !== null && openableSite(origin, [callStack(origin)]),
    error && html("p", { class: "note" }, `The program's error: ${error}`),
    holders.some(([index]) => index !== null) && holdersTable(failure),
    within_bytes !== null &&
      html("p", { class: "verdict" }, html("strong", {}, "Simulated: "), failureVerdict(failure)),
    html("p", { class: "remedy" }, remedy),
  ];
  return html("article", { class: "alert" }, ...parts.filter(Boolean));
}

function overflowCard({ needed_bytes, variable, command, note }) {
  return html(
    "article",
    { id: "overflow" },
    html("h3", {}, "To slow down instead of failing"),
    html(
      "p",
      {},
      `An overflow of ${bytes(needed_bytes)} to the host would have served the last request (simulated). ` +
        "The trace cannot show what the program needs after it, so this allows more. The pool takes " +
        "host memory only when it must, and kernels are about 80 times slower on it.",
    ),
    copyable("command with an overflow", command),
    note ? html("p", {}, note) : "",
    copyable("variable with an overflow", `CUSLAB=${variable}`),
  );
}

function showFailures() {
  const { count: total, listed, overflow } = report.failures;
  const SHOWN = 2;
  $("failures-section").hidden = total === 0;
  const half = listed.length / 2;
  $("failures-note").append(
    `The recorded program had ${counted(total, "request")} refused.`,
    listed.length < total ? ` The first ${half} and the last ${half} are listed.` : "",
  );
  // The last is the one that ended the program, if any did.
  const cards = listed.map(failureCard);
  const earlier = cards.length > SHOWN + 1 ? cards.splice(0, cards.length - SHOWN) : [];
  const summary = html("summary", {}, counted(earlier.length, "earlier failure"));
  if (earlier.length > 0) $("failures").append(html("details", {}, summary, ...earlier));
  $("failures").append(...cards, overflow ? overflowCard(overflow) : "");
}
