// Live and held bytes over time.

function showTimeline() {
  const { allocations, live, kept, peak, earlier_blocks } = profile;
  const container = $("timeline");
  const areas = [
    { points: live, label: "Live", colour: "live" },
    { points: kept, label: "Live, and kept to the end", colour: "kept" },
  ];
  const lines = runs.map((run) => ({
    points: run.held,
    label: `Held by ${run.name}`,
    colour: runColour(run),
    shape: runShape(run),
    end: run.served,
  }));
  // The first allocation that a point stands for.
  const timeOf = (point) => Math.ceil((point * allocations) / live.length);
  const pointOf = (time) =>
    Math.floor((Math.min(Math.floor(time), allocations - 1) * live.length) / allocations);
  const middleOf = (point) => frame.x((timeOf(point) + timeOf(point + 1)) / 2);
  const refusals = report.failures.points;
  const tallest = Math.max(...[...areas, ...lines].flatMap((series) => series.points));
  // A vast request would flatten the curves.
  const asked = Object.values(refusals).map(({ live_bytes, size }) => live_bytes + size);
  const high = 1.05 * clamp(Math.max(...asked), tallest, 2 * tallest);
  const cursor = svg("line", { class: "axis", visibility: "hidden" });
  // The point that the cursor is on.
  let current = pointOf(peak.time);
  let frame;

  // With `isLive`, the second half of a point that has a refusal shows what was live at that moment.
  function steps({ points, end = allocations }, isLive = false) {
    const step = (value, point) => {
      const refusal = isLive && refusals[point]?.time > 0 && refusals[point];
      const dip = refusal ? `H${middleOf(point)}V${frame.y(Math.min(value, refusal.live_bytes))}` : "";
      return `V${frame.y(value)}${dip}H${frame.x(Math.min(timeOf(point + 1), end))}`;
    };
    return `M${frame.left} ${frame.bottom}${points.map(step).join("")}`;
  }

  function draw() {
    frame = new Frame(container, { from: 0, to: allocations, low: 0, high });
    // The stroke keeps a spike visible when it is narrower than a pixel.
    const area = (series) => {
      const paint = { fill: colour(series.colour), stroke: colour(series.colour) };
      return svg("path", { d: `${steps(series, true)}V${frame.bottom}Z`, ...paint });
    };
    // An arrow from the live bytes up to what the request would have made of them.
    const refusal = ([point, { time, live_bytes, size }]) => {
      const x = time > 0 ? (middleOf(+point) + frame.x(timeOf(+point + 1))) / 2 : frame.left;
      const foot = frame.y(live_bytes);
      const tip = Math.min(frame.y(Math.min(live_bytes + size, high)), foot - 8);
      return svg("path", { class: "refusal", d: `M${x - 5} ${foot}h10M${x} ${foot}V${tip}M${x} ${tip}l-4 7h8z` });
    };
    const band = { x: frame.left, y: frame.top, height: frame.height };
    const dot = { cx: frame.x(peak.time + 0.5), cy: frame.y(peak.bytes), r: 4 };
    const line = (series) =>
      svg("path", { d: steps(series), class: series.shape, stroke: colour(series.colour) });
    const cross = ({ points, end }) => {
      const at = { x: frame.x(end), y: frame.y(points.at(-1) ?? 0) + 8 };
      return svg("text", { class: "failure", "text-anchor": "middle", ...at }, "✖");
    };
    const parts = [
      svg("rect", { class: "earlier", ...band, width: frame.x(earlier_blocks) - frame.left }),
      ...frame.axes("Memory", true),
      ...areas.map(area),
      ...lines.toReversed().map(line),
      ...lines.filter(({ end }) => end < allocations).map(cross),
      ...Object.entries(refusals).map(refusal),
      ...frame.peakMarker(),
      svg("circle", { class: "peak-dot", ...dot }),
    ];
    const about = { role: "img", "aria-label": "Live and held bytes over time" };
    container.replaceChildren(svg("svg", about, ...parts, cursor));
  }

  function leave() {
    cursor.setAttribute("visibility", "hidden");
    hideTooltip();
  }

  function showPoint(point, place) {
    current = clamp(point, 0, live.length - 1);
    const [first, last, x] = [timeOf(current) + 1, timeOf(current + 1), middleOf(current)];
    const value = (points) => (current < points.length ? bytes(points[current]) : "out of memory");
    const row = ({ points, label, colour }) => keyed(colour, `${label}: ${value(points)}`);
    const title =
      first === last
        ? `Allocation ${count(last)}`
        : `Most in allocations ${count(first)} to ${count(last)}`;
    const refused = [refusals[current]]
      .filter(Boolean)
      .map((it) => `A request for ${bytes(it.size)} was refused here, with ${bytes(it.live_bytes)} live.`);
    const box = container.getBoundingClientRect();
    place ??= { clientX: box.left + x, clientY: box.top + frame.top };
    fill(cursor, { x1: x, x2: x, y1: frame.top, y2: frame.bottom, visibility: "visible" }, []);
    showTooltip(place, title, [...[...areas, ...lines].map(row), ...refused]);
  }

  // A finger leaves as soon as it is lifted, which is when its owner can read the figures.
  container.onpointerleave = (event) => event.pointerType === "touch" || leave();
  container.onblur = container.onpointercancel = leave;
  container.onpointermove = container.onpointerdown = (event) => {
    const { time, inside } = frame.locate(event);
    if (inside) showPoint(pointOf(time), event);
    else leave();
  };
  container.onkeydown = (event) => {
    const isShown = cursor.getAttribute("visibility") === "visible";
    const step = isShown ? (event.shiftKey ? 25 : 1) : 0;
    const targets = { ArrowLeft: current - step, ArrowRight: current + step, Home: 0, End: Infinity };
    if (event.key === "Escape") leave();
    if (!(event.key in targets) || event.altKey || event.metaKey) return;
    event.preventDefault();
    showPoint(targets[event.key]);
  };

  $("timeline-legend").append(
    ...areas.map((series) => keyed(series.colour, series.label)),
    ...lines.map((series) => keyed(series.colour, series.label, series.shape)),
  );
  $("timeline-note").append(
    "Live bytes are requested and not freed. Held bytes are all that the pool has taken from the " +
      "driver. Kept blocks are never freed, or only after a failure has ended the program: a " +
      "steady rise is a leak or a growing cache.",
    live.length < allocations
      ? ` Each of the ${count(live.length)} points is the most in up to ${count(Math.ceil(allocations / live.length))} allocations.`
      : "",
    lines.some(({ end }) => end < allocations) ? " ✖ marks where the simulated device ran out." : "",
    asked.length > 0
      ? " A red arrow is a request that was refused in the recording. It starts at the bytes that were live then."
      : "",
    earlier_blocks > 0
      ? ` The shaded start stands for the ${counted(earlier_blocks, "block")} from before the history began.`
      : "",
  );
  return draw;
}
