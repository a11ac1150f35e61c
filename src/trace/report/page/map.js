// The map of addresses over time.

const SIZE_BOUNDS = [2 ** 16, 2 ** 20, 2 ** 24, 2 ** 28];
// How near, in pixels, the pointer must be to a block, and how far it must be dragged to zoom.
const REACH = 3;
const LEAST_DRAG = 6;

const COLOURINGS = {
  size: {
    of: ({ size }) => `size-${SIZE_BOUNDS.filter((bound) => size > bound).length}`,
    legend: () => [
      ...SIZE_BOUNDS.map((bound, index) => keyed(`size-${index}`, `Up to ${bytes(bound, 0)}`)),
      keyed(`size-${SIZE_BOUNDS.length}`, "Larger"),
    ],
  },
  stream: {
    of: ({ stream }) => streamColour(stream),
    legend: () => [
      ...profile.streams.map(({ name }) => keyed(streamColour(name), streamLabel(name))),
      ...(profile.stream_count > profile.streams.length
        ? [keyed("series-rest", "Other streams")]
        : []),
    ],
  },
};

function describeBlock({ size, start, end, stream, offset }) {
  const share = percent(end - start, profile.allocations);
  return [
    `Stream: ${streamLabel(stream)}`,
    `Lifetime: ${counted(end - start, "allocation")}, ${share} of the trace`,
    `From allocation ${count(start + 1)} to ${end === profile.allocations ? "the end" : count(end)}`,
    `Offset: ${bytes(offset)} to ${bytes(offset + size)}`,
  ];
}

// The blocks that are not drawn one by one, as an image with a pixel for each cell.
function shading(rows) {
  const canvas = html("canvas", { width: rows[0].length, height: rows.length });
  const context = canvas.getContext("2d");
  const image = context.createImageData(canvas.width, canvas.height);
  [...rows.toReversed().join("")].forEach((digit, cell) => {
    image.data[4 * cell + 3] = (255 * Number(digit)) / 9;
  });
  context.putImageData(image, 0, 0);
  context.globalCompositeOperation = "source-in";
  context.fillStyle = colour("others");
  context.fillRect(0, 0, canvas.width, canvas.height);
  return canvas;
}

function place(element, left, top, width, height) {
  const pixels = Object.entries({ left, top, width, height });
  pixels.forEach(([name, value]) => (element.style[name] = `${value}px`));
}

class AddressMap {
  constructor() {
    this.container = $("map");
    [this.canvas, this.overlay, this.outline] = this.container.children;
    fill(this.overlay, { role: "img", "aria-label": "Blocks by address and time" }, []);
    $("map-strategy").append(...runs.map((run) => html("option", {}, run.name)));
    $("map-strategy").value = report.advice?.strategy ?? runs.at(-1).name;
    $("map-colour").value = profile.stream_count > 1 ? "stream" : "size";
    $("map-strategy").onchange = $("map-reset").onclick = () => this.zoom(null);
    $("map-colour").onchange = () => this.draw();
    this.container.onpointerdown = (event) => this.press(event);
    this.container.onpointermove = (event) => this.move(event);
    this.container.onpointerup = (event) => this.release(event);
    this.container.onpointerleave = this.container.onpointercancel = () => this.leave();
  }

  zoom(view) {
    this.view = view;
    $("map-reset").disabled = !view;
    this.leave();
    this.draw();
  }

  draw() {
    const { map, served } = runs[$("map-strategy").selectedIndex];
    const colouring = COLOURINGS[$("map-colour").value];
    const whole = { from: 0, to: profile.allocations, low: 0, high: Math.max(map.height, 1) };
    const frame = (this.frame = new Frame(this.container, this.view ?? whole));
    this.blocks = map.offsets.flatMap((offset, index) => {
      const [size, start, end, stream] = report.drawn.blocks[index];
      const box = {
        left: Math.max(frame.x(start), frame.left),
        right: Math.min(frame.x(Math.min(end, served)), frame.right),
        top: Math.max(frame.y(offset + size), frame.top),
        bottom: Math.min(frame.y(offset), frame.bottom),
      };
      const shows = box.left <= box.right && box.top <= box.bottom;
      return shows
        ? [{ size, start, end, offset, stream: report.drawn.streams[stream], ...box }]
        : [];
    });
    this.paint(map, served, colouring);
    this.overlay.replaceChildren(...frame.axes("Address", false), ...frame.peakMarker());

    const others = served - map.offsets.length;
    const grey = others > 0 ? [keyed("others", "Other blocks, merged")] : [];
    $("map-legend").replaceChildren(...colouring.legend(), ...grey);
    $("map-note").replaceChildren(
      "A block is as tall as its size and as wide as its lifetime; the gaps are free. Addresses " +
        "are offsets into the pool, without the pages that never hold a block. ",
      others > 0
        ? `The ${count(map.offsets.length)} blocks of the largest area are drawn one by one, and the other ${count(others)} are merged into grey.`
        : `Every block is drawn (${count(served)}).`,
      served < profile.allocations ? " The map ends where the device ran out." : "",
    );
  }

  paint(map, served, colouring) {
    const { canvas, frame } = this;
    place(canvas, frame.left, frame.top, frame.width, frame.height);
    canvas.width = frame.width * devicePixelRatio;
    canvas.height = frame.height * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(-frame.left, -frame.top);
    if (map.others.length > 0) {
      const [left, top] = [frame.x(0), frame.y(map.height)];
      context.imageSmoothingEnabled = false;
      context.drawImage(
        shading(map.others),
        left,
        top,
        frame.x(profile.allocations) - left,
        frame.y(0) - top,
      );
      context.clearRect(frame.x(served), frame.top, frame.x(profile.allocations), frame.height);
    }
    // A hairline parts large neighbours. A tall block shows however briefly it lives.
    const extent = (pixels, least) => (pixels > 4 ? pixels - 0.7 : Math.max(pixels, least));
    for (const [name, blocks] of Map.groupBy(this.blocks, colouring.of)) {
      context.fillStyle = colour(name);
      for (const { left, right, top, bottom } of blocks) {
        const height = extent(bottom - top, 0.3);
        context.fillRect(left, bottom - height, extent(right - left, height > 4 ? 1 : 0.3), height);
      }
    }
  }

  press(event) {
    this.move(event);
    const point = this.frame.locate(event);
    if (event.button !== 0 || !point.inside) return;
    this.anchor = point;
    this.container.setPointerCapture(event.pointerId);
  }

  move(event) {
    const { x, y, inside } = this.frame.locate(event);
    if (this.anchor) {
      const [left, right] = [x, this.anchor.x].sort((a, b) => a - b);
      const [top, bottom] = [y, this.anchor.y].sort((a, b) => a - b);
      hideTooltip();
      return this.mark({ left, right, top, bottom });
    }
    let [nearest, least] = [null, REACH];
    for (const block of inside ? this.blocks : []) {
      const distance = Math.max(block.left - x, x - block.right, block.top - y, y - block.bottom);
      if (distance < least) [nearest, least] = [block, distance];
    }
    if (!nearest) return this.leave();
    this.mark(nearest);
    showTooltip(event, exactBytes(nearest.size), describeBlock(nearest));
  }

  // A drag along one axis zooms that axis alone.
  release(event) {
    const [a, b] = [this.anchor, this.frame.locate(event)];
    this.anchor = null;
    if (!a) return;
    const [across, up] = [a.x - b.x, a.y - b.y].map((pixels) => Math.abs(pixels) >= LEAST_DRAG);
    if (!across && !up) return this.move(event);
    const whole = (p, q) => [Math.floor(Math.min(p, q)), Math.ceil(Math.max(p, q))];
    const [from, to] = across ? whole(a.time, b.time) : [this.frame.from, this.frame.to];
    const [low, high] = up ? whole(a.offset, b.offset) : [this.frame.low, this.frame.high];
    this.zoom({ from, to, low, high });
  }

  mark({ left, right, top, bottom }) {
    place(this.outline, left, top, right - left, bottom - top);
    this.outline.hidden = false;
  }

  leave() {
    this.anchor = null;
    this.outline.hidden = true;
    hideTooltip();
  }
}
