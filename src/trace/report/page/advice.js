// The recommended settings.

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
    "A little above the tightest limit that finishes. Add room for larger inputs.",
  ],
};

function adviceCard(key, offer) {
  const [title, purpose] = PURPOSES[key];
  const heading = [html("h3", {}, title), html("p", { class: "note" }, purpose)];
  if (key === "limit" && offer.Ok && report.failures.count > 0) {
    const warning = "It also serves the requests that failed, but no limit outlasts a leak.";
    heading[1].append(` ${warning}`);
  }
  const body = offer.Ok
    ? describeChoice(offer.Ok)
    : offer.Needless
      ? [html("p", {}, `No ${key} would help: ${offer.Needless}.`)]
      : [html("p", {}, `No ${key} is recommended: ${offer.Err}.`)];
  return html("article", { id: `advice-${key}` }, ...heading, ...body);
}

// Text with a button that copies it.
function copyable(what, text) {
  const code = html("pre", {}, text);
  const button = html("button", { type: "button", "aria-label": `Copy the ${what}` }, "Copy");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(code);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
  };
  button.onblur = () => (button.textContent = "Copy");
  return html("div", { class: "copyable" }, code, button);
}

function describeChoice({ variable, calls, command, passes, figures }) {
  const held = figures.peak_held_bytes;
  const verdict =
    `Holds ${bytes(held)}, ${timesLive(held)} the live bytes, with ` +
    `${counted(figures.driver_allocations, "driver allocation")} after start-up and ` +
    `${counted(figures.page_moves, "page move")} in ${counted(passes, "pass", "passes")}.`;
  const check = command
    ? [html("p", { class: "note" }, "This prints the same figures:"), copyable("command", command)]
    : [html("p", { class: "note" }, "To check it, keep the trace in a file and report on that.")];
  return [
    html("p", { class: "verdict" }, verdict),
    copyable("Rust code", ["Pool::builder()", ...calls, ".build(&ctx)?"].join("\n    ")),
    copyable("variable", `CUSLAB=${variable}`),
    html("div", { class: "check" }, ...check),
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
  const verb = advice.strategy === usual.name ? "Keep " : "Use ";
  $("advice-note").append(verb, html("strong", {}, advice.strategy), `. ${reason}`);
  $("advice").append(...Object.keys(PURPOSES).map((key) => adviceCard(key, advice[key])));
  $("replay-note").append(
    `Each row of the table is a simulated replay of ${counted(passes, "pass", "passes")} over the ` +
      "trace; the charts show the first pass. A page move is several driver calls. On a GPU, busy " +
      "streams keep freed blocks from each other for longer, so a pool may hold more or wait. Run a " +
      "command in the folder where the report was made. Without --simulate and --device-memory, it " +
      "uses the GPU.",
  );
}
