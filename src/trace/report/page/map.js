// The map of addresses over time.

const SIZE_BOUNDS = [2 ** 16, 2 ** 20, 2 ** 24, 2 ** 28];
// How near, in pixels, a pointer and a finger must be to a block.
const [REACH, TOUCH_REACH] = [3, 12];

// The most allocations that a zoom to the peak shows.
const PEAK_ALLOCATIONS = 200;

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
      ...profile.streams
        .slice(0, STREAM_COLOURS)
        .map(({ name }) => keyed(streamColour(name), streamLabel(name))),
      ...(profile.stream_count > STREAM_COLOURS ? [keyed("series-rest", "Other streams")] : []),
    ],
  },
};

const isAtPeak = ({ start, end }) => start <= profile.peak.time && profile.peak.time < end;

function describeBlock({ size, start, end, stream, isKept, origin, offset, isInWindow }) {
  const share = percent(end - start, profile.allocations);
  const from = start < profile.earlier_blocks ? "before the history" : `allocation ${count(start + 1)}`;
  return [
    ...(origin === null ? [] : [`Call site: ${siteLabel(origin)}`]),
    `Stream: ${streamLabel(stream)}`,
    `Lifetime: ${counted(end - start, "allocation")}, ${share} of the trace`,
    `From ${from} to ${isKept ? "the end" : `allocation ${count(end)}`}`,
    isInWindow ? "In a window, on pages that lie apart" : `Offset: ${bytes(offset)} to ${bytes(offset + size)}`,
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

// A range of `length` around `middle`, moved to lie between 0 and `whole`. It is undefined if it
// would be the whole.
function rangeAround(middle, length, whole) {
  const rounded = Math.max(Math.round(length), 1);
  const start = clamp(Math.round(middle - rounded / 2), 0, whole - rounded);
  return rounded < whole ? [start, start + rounded] : undefined;
}

class AddressMap {
  // The ranges of `times` and `offsets` that are shown. One that is undefined is shown whole.
  view = {};
  picked = null;

  constructor() {
    this.container = $("map");
    [this.canvas, this.overlay, this.outline] = this.container.children;
    $("map-strategy").append(...runs.map((run) => html("option", {}, run.name)));
    $("map-strategy").value = report.advice?.strategy ?? runs.at(-1).name;
    $("map-colour").value = profile.stream_count > 1 ? "stream" : "size";
    this.load();
  }

  // Takes the blocks of the chosen strategy, and keeps the zoom and the picked block.
  load() {
    this.run = runs[$("map-strategy").selectedIndex];
    this.height = Math.max(this.run.map.height, 1);
    this.blocks = this.run.map.offsets.map((offset, index) => {
      const [size, start, end, streamIndex, isKept, origin] = report.drawn.blocks[index];
      const stream = report.drawn.streams[streamIndex];
      const isInWindow = offset >= (this.run.map.windows ?? Infinity);
      return { index, size, start, end, stream, isKept, origin, offset, isInWindow };
    });
    if (this.view.offsets?.[0] >= this.height) this.view.offsets = undefined;
    this.draw();
    this.describe(this.blocks[this.picked?.index]);
  }

  show(view) {
    this.view = view;
    this.draw();
  }

  // Shows ranges that are `across` and `up` times as long as now, around a time and an offset.
  showAround(time, offset, across = 1, up = 1) {
    const { from, to, low, high } = this.frame;
    this.show({
      times: rangeAround(time, (to - from) * across, profile.allocations),
      offsets: rangeAround(offset, (high - low) * up, this.height),
    });
  }

  // The middle of the part of `block` that is in view, or of the whole block if none is.
  middleOf({ start, end, offset, size }) {
    const { from, to, low, high } = this.frame;
    const middle = (first, last, least, most) =>
      first < most && last > least
        ? (Math.max(first, least) + Math.min(last, most)) / 2
        : (first + last) / 2;
    return [middle(start, end, from, to), middle(offset, offset + size, low, high)];
  }

  // Zooms the chosen axes, around the picked block if that is in view.
  zoom(factor) {
    const { from, to, low, high } = this.frame;
    const isInView = this.picked && this.boxOf(this.picked);
    const middle = isInView ? this.middleOf(this.picked) : [(from + to) / 2, (low + high) / 2];
    const axes = $("map-axes").value;
    this.showAround(...middle, axes === "address" ? 1 : factor, axes === "time" ? 1 : factor);
  }

  // Shows the time around the peak, and the addresses of the blocks that are live then.
  showPeak() {
    const live = this.blocks.filter(isAtPeak);
    const low = live.reduce((least, block) => Math.min(least, block.offset), this.height);
    const high = live.reduce((most, block) => Math.max(most, block.offset + block.size), 0);
    const length = clamp(profile.allocations / 10, 3, PEAK_ALLOCATIONS);
    this.show({
      times: rangeAround(profile.peak.time + 0.5, length, profile.allocations),
      offsets: low < high && high - low < this.height ? [low, high] : undefined,
    });
  }

  pan(across, up) {
    const { from, to, low, high } = this.frame;
    const moved = (first, last, way) => (first + last) / 2 + way * Math.ceil((last - first) / 4);
    this.showAround(moved(from, to, across), moved(low, high, up));
  }

  // Brings a block into view, and describes it.
  pick(block) {
    if (block && !this.boxOf(block)) this.showAround(...this.middleOf(block));
    this.describe(block);
  }

  // Outlines a block, and gives its details below the map.
  describe(block) {
    this.picked = block;
    this.mark();
    $("map-picked").replaceChildren();
    if (!block) return;
    $("map-picked").append(
      html("strong", {}, exactBytes(block.size)),
      ...describeBlock(block).map((line) => html("div", {}, line)),
      hasCallStack(block.origin) ? callStack(block.origin) : "",
    );
  }

  // Where a block is on the page, or null if it is out of view.
  boxOf({ size, start, end, offset }) {
    const { frame } = this;
    const last = Math.min(end, this.run.served);
    if (last <= frame.from || start >= frame.to) return null;
    if (offset + size <= frame.low || offset >= frame.high) return null;
    return {
      left: Math.max(frame.x(start), frame.left),
      right: Math.min(frame.x(last), frame.right),
      top: Math.max(frame.y(offset + size), frame.top),
      bottom: Math.min(frame.y(offset), frame.bottom),
    };
  }

  // The block under the pointer, or else the nearest within reach.
  blockAt(event) {
    const { x, y, inside } = this.frame.locate(event);
    let [nearest, least] = [null, event.pointerType === "touch" ? TOUCH_REACH : REACH];
    for (const block of inside ? this.visible.toReversed() : []) {
      const { left, right, top, bottom } = block.painted;
      const distance = Math.max(left - x, x - right, top - y, y - bottom, 0);
      if (distance < least) [nearest, least] = [block, distance];
    }
    return nearest;
  }

  draw() {
    const { map, served } = this.run;
    const colouring = COLOURINGS[$("map-colour").value];
    const { times: [from, to] = [0, profile.allocations] } = this.view;
    const { offsets: [low, high] = [0, this.height] } = this.view;
    const frame = (this.frame = new Frame(this.container, { from, to, low, high }));
    // Later blocks cover earlier ones, so the largest and those at the peak come last.
    this.visible = this.blocks
      .filter((block) => this.boxOf(block))
      .sort((a, b) => isAtPeak(a) - isAtPeak(b) || a.size - b.size);
    this.paint(colouring);
    const marks = [...frame.peakMarker(0), ...this.windowsMarker()];
    this.overlay.replaceChildren(...frame.axes("Address", false), ...marks);
    this.mark();

    const isWhole = !this.view.times && !this.view.offsets;
    for (const id of ["map-out", "map-reset"]) $(id).ariaDisabled = isWhole;
    const others = served - map.offsets.length;
    const grey = others > 0 ? [keyed("others", "Other blocks, merged")] : [];
    $("map-legend").replaceChildren(...colouring.legend(), ...grey);
    $("map-note").replaceChildren(
      "A block is as tall as its size and as wide as its lifetime; the gaps are free. Addresses " +
        "are offsets into the pool, without the pages that never hold a block. ",
      map.windows === null
        ? ""
        : "The blocks above the dashed line lie in windows: each is made of free pages that lie apart, " +
          "mapped a second time side by side. They take no memory beyond those pages, which show as " +
          "gaps below the line or not at all, so the axis can pass the held bytes. ",
      others > 0
        ? `The ${count(map.offsets.length)} blocks of the largest size or area are drawn one by one, and the other ${count(others)} are merged into grey.`
        : `Every block is drawn (${count(served)}).`,
      served < profile.allocations ? " The map ends where the device ran out." : "",
    );
  }

  // The line below the blocks that lie in windows, if it is in view.
  windowsMarker() {
    const [{ windows }, { left, right, low, high }] = [this.run.map, this.frame];
    if (windows === null || windows < low || windows > high) return [];
    const y = this.frame.y(windows);
    return [
      svg("line", { class: "marker windows", x1: left, x2: right, y1: y, y2: y }),
      svg("text", { class: "band-label", x: left + 6, y: y - 5 }, "in windows ↑"),
    ];
  }

  paint(colouring) {
    const { canvas, frame } = this;
    const { map, served } = this.run;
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
    const colours = {};
    for (const block of this.visible) {
      const box = this.boxOf(block);
      const height = extent(box.bottom - box.top, 0.3);
      const width = extent(box.right - box.left, isAtPeak(block) ? 3 : height > 4 ? 1 : 0.3);
      const middle = (box.left + box.right - width) / 2;
      const left = clamp(Math.min(box.left, middle), frame.left, frame.right - width);
      block.painted = { left, right: left + width, top: box.bottom - height, bottom: box.bottom };
      const name = colouring.of(block);
      context.fillStyle = colours[name] ??= colour(name);
      context.fillRect(left, box.bottom - height, width, height);
    }
  }

  // Outlines a box, or else the picked block.
  mark(box = this.picked && this.boxOf(this.picked)) {
    this.outline.hidden = !box;
    if (box) place(this.outline, box.left, box.top, box.right - box.left, box.bottom - box.top);
  }
}
