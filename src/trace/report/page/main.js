// The top of the page, and the order in which the rest is drawn.

function showAlerts() {
  const failure = (run) => {
    const first = run.served < profile.allocations;
    const when = first ? `at allocation ${count(run.served + 1)}` : "in a later pass";
    return `On the simulated device, ${run.name} fails ${when}: ${run.error}`;
  };
  const alerts = [
    ...(profile.allocations === 0
      ? ["The trace has no allocations, so there is nothing to draw."]
      : []),
    ...report.warnings.map((warning) => `Warning: ${warning}.`),
    ...runs.filter((run) => run.error).map(failure),
  ];
  $("alerts").append(...alerts.map((text) => html("p", { class: "alert" }, text)));
}

function showHeadline() {
  const { allocations, peak, kept, stream_count } = profile;
  const run = runs.at(-1);
  const held = run.figures?.peak_held_bytes;
  const tile = (label, figure, detail) =>
    html(
      "div",
      {},
      html("dt", { class: "note" }, label),
      html("dd", { class: "figure" }, figure),
      html("dd", { class: "note" }, detail),
    );
  $("headline").append(
    tile("Allocations", count(allocations), `on ${counted(stream_count, "stream")}`),
    tile("Peak live", bytes(peak.bytes), `in ${counted(peak.blocks, "block")}`),
    held
      ? tile(`Peak held by ${run.name}`, bytes(held), `${timesLive(held)} live, simulated`)
      : tile(`Peak held by ${run.name}`, "Out of memory", "simulated"),
    tile("Kept to the end", bytes(kept.at(-1)), `${percent(kept.at(-1), peak.bytes)} of the peak`),
  );
}

// Says how much of the growth is the program's, and how much the pool's.
function showFindings() {
  const { live, peak } = profile;
  const run = runs.at(-1);
  const half = Math.floor(live.length / 2);
  const [early, late] = [live.slice(0, half), live.slice(half)].map((part) => Math.max(...part));
  const sentences = [
    half > 0
      ? `The program's own need reaches ${bytes(early)} in the first half of the trace and ${bytes(late)} in the second.`
      : `The program needs ${bytes(peak.bytes)}.`,
  ];
  if (run.figures) {
    const extra = bytes(run.figures.first_pass_held_bytes - peak.bytes);
    sentences.push(`The default pool adds ${extra} in free gaps, caches and rounding.`);
    const later = run.figures.peak_held_bytes - run.figures.first_pass_held_bytes;
    if (later > 0) sentences.push(`It takes ${bytes(later)} more when the trace is repeated.`);
  }
  $("findings").append(sentences.join(" "));
}

document.title = `${report.name}: cuslab report`;
$("name").append(report.name);
$("footer").append(`Written by cuslab ${report.version}.`);
$("device").append(report.device);
showAlerts();
showFailures();

if (profile.allocations > 0) {
  document.querySelector("main").hidden = false;
  showHeadline();
  showFindings();
  showSites();
  showPeak();
  if (profile.stream_count > 1) showStreams();
  showSizes();
  showStrategies();
  showAdvice();

  const [drawTimeline, map] = [showTimeline(), new AddressMap()];
  listenToPointer(map);
  listenToKeysAndButtons(map);
  const draw = () => {
    drawTimeline();
    map.draw();
  };
  // An observer also reports the first size.
  new ResizeObserver(draw).observe($("map"));
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;
}
