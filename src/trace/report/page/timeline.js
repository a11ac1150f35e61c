// Live and held bytes over time.

function showTimeline() {
  const { allocations, live, kept } = profile;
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
  const high = 1.05 * Math.max(...[...areas, ...lines].flatMap((series) => series.points));
  const cursor = svg("line", { class: "axis", visibility: "hidden" });
  let frame;

  function steps({ points, end = allocations }) {
    const step = (value, point) =>
      `V${frame.y(value)}H${frame.x(Math.min(timeOf(point + 1), end))}`;
    return `M${frame.left} ${frame.bottom}${points.map(step).join("")}`;
  }

  function draw() {
    frame = new Frame(container, { from: 0, to: allocations, low: 0, high });
    const area = (series) =>
      svg("path", { d: `${steps(series)}V${frame.bottom}Z`, fill: colour(series.colour) });
    const line = (series) =>
      svg("path", { d: steps(series), class: series.shape, stroke: colour(series.colour) });
    const cross = ({ points, end }) => {
      const at = { x: frame.x(end), y: frame.y(points.at(-1) ?? 0) + 8 };
      return svg("text", { class: "failure", "text-anchor": "middle", ...at }, "✖");
    };
    const parts = [
      ...frame.axes("Memory", true),
      ...areas.map(area),
      ...lines.toReversed().map(line),
      ...lines.filter(({ end }) => end < allocations).map(cross),
      ...frame.peakMarker(),
    ];
    const about = { role: "img", "aria-label": "Live and held bytes over time" };
    container.replaceChildren(svg("svg", about, ...parts, cursor));
  }

  function leave() {
    cursor.setAttribute("visibility", "hidden");
    hideTooltip();
  }

  container.onpointerleave = leave;
  container.onpointermove = container.onpointerdown = (event) => {
    const { x, time, inside } = frame.locate(event);
    if (!inside) return leave();
    const point = Math.floor(
      (Math.min(Math.floor(time), allocations - 1) * live.length) / allocations,
    );
    const [first, last] = [timeOf(point) + 1, timeOf(point + 1)];
    const row = ({ points, label, colour }) =>
      keyed(colour, `${label}: ${point < points.length ? bytes(points[point]) : "out of memory"}`);
    const title =
      first === last
        ? `Allocation ${count(last)}`
        : `Most in allocations ${count(first)} to ${count(last)}`;
    fill(cursor, { x1: x, x2: x, y1: frame.top, y2: frame.bottom, visibility: "visible" }, []);
    showTooltip(event, title, [...areas, ...lines].map(row));
  };

  $("timeline-legend").append(
    ...areas.map((series) => keyed(series.colour, series.label)),
    ...lines.map((series) => keyed(series.colour, series.label, series.shape)),
  );
  $("timeline-note").append(
    "Live bytes are requested and not freed. Held bytes are all that the pool has taken from the " +
      "driver. Kept blocks are still live at the last allocation: a steady rise is a leak or a growing cache.",
    live.length < allocations
      ? ` Each of the ${count(live.length)} points is the most in up to ${count(Math.ceil(allocations / live.length))} allocations.`
      : "",
    lines.some(({ end }) => end < allocations) ? " ✖ marks where the device ran out." : "",
  );
  return draw;
}
