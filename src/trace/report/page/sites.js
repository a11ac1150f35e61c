// Call sites, call stacks and the requests that failed.

// One line that says who made a request. `index` refers to `report.origins`, or is null.
function siteLabel(index) {
  const { site, label } = report.origins[index] ?? {};
  return [label && `“${label}”`, site].filter(Boolean).join(" at ") || "No frames";
}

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
      "This trace has no call sites. PyTorch's snapshots have them, and so do cuslab's own " +
        "recordings of Rust programs.",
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
  $("sites-note").append(
    "A block's call site is the innermost line of your own code that led to it, or a library's " +
      "line if there is none. Open a call site to see its largest call stacks.",
  );
}

function failureVerdict({ size, live_bytes, within_bytes, is_served }) {
  const memory = bytes(within_bytes);
  if (is_served) return `cuslab would have served it within ${memory}.`;
  if (size + live_bytes > within_bytes) {
    return `No allocator could have served it: with the live bytes it needs more than ${memory}.`;
  }
  return is_served === null
    ? `cuslab ran out of memory earlier, within ${memory}.`
    : `cuslab would not have served it within ${memory}.`;
}

function failureCard(failure) {
  const { number, time, size, live_bytes, held_bytes, device_free_bytes, error, origin } = failure;
  const state = [`${bytes(live_bytes)} was live`];
  if (held_bytes >= live_bytes && held_bytes !== null) {
    state.push(`${bytes(held_bytes - live_bytes)} cached`);
  }
  if (device_free_bytes !== null) state.push(`${bytes(device_free_bytes)} free on the device`);
  const notes = [
    error && `The program's error: ${error}`,
    device_free_bytes >= size + 2 ** 25 &&
      "The device had room for it, so a cap on the process's memory probably refused it.",
  ];
  return html(
    "article",
    { class: "alert" },
    html("h3", {}, `${count(number)}. ${bytes(size)} refused after ${counted(time, "allocation")}`),
    html("p", {}, `${new Intl.ListFormat("en").format(state)}.`),
    ...(origin === null ? [] : [openableSite(origin, [callStack(origin)])]),
    ...notes.filter(Boolean).map((note) => html("p", { class: "note" }, note)),
    html("p", { class: "verdict" }, html("strong", {}, "Simulated: "), failureVerdict(failure)),
  );
}

function showFailures() {
  const { count: total, listed } = report.failures;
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
  $("failures").append(...cards);
}
