// What the mouse, a finger, the keyboard and the buttons do to the map.

// How far, in pixels, a pointer must be dragged to zoom.
const LEAST_DRAG = 6;

function listenToPointer(map) {
  const { container } = map;
  // Where a drag began.
  let anchor = null;
  const leave = () => {
    anchor = null;
    hideTooltip();
    map.mark();
  };
  container.onpointerleave = container.onpointercancel = leave;

  container.onpointerdown = (event) => {
    const point = map.frame.locate(event);
    if (event.button !== 0 || !point.inside) return;
    anchor = point;
    container.setPointerCapture(event.pointerId);
  };

  container.onpointermove = (event) => {
    if (anchor) {
      const { x, y } = map.frame.locate(event);
      const [left, right] = [x, anchor.x].sort((a, b) => a - b);
      const [top, bottom] = [y, anchor.y].sort((a, b) => a - b);
      hideTooltip();
      return map.mark({ left, right, top, bottom });
    }
    const block = map.blockAt(event);
    if (!block) return leave();
    map.mark(map.boxOf(block));
    showTooltip(event, exactBytes(block.size), describeBlock(block));
  };

  // A drag along one axis zooms that axis alone, and a click or a tap picks a block.
  container.onpointerup = (event) => {
    const [a, b] = [anchor, map.frame.locate(event)];
    if (!a) return;
    leave();
    const least = event.pointerType === "touch" ? 4 * LEAST_DRAG : LEAST_DRAG;
    const [across, up] = [a.x - b.x, a.y - b.y].map((pixels) => Math.abs(pixels) >= least);
    if (!across && !up) return map.pick(map.blockAt(event));
    const whole = (p, q) => [Math.floor(Math.min(p, q)), Math.ceil(Math.max(p, q))];
    map.show({
      times: across ? whole(a.time, b.time) : map.view.times,
      offsets: up ? whole(a.offset, b.offset) : map.view.offsets,
    });
  };
}

// The block to which an arrow key moves: sideways the one allocated next, and up or down the
// neighbour in memory. With no block picked, it is the largest in view.
function neighbour(map, across, up) {
  const { picked, blocks } = map;
  if (!picked) return best(map.visible, (block) => block.size * (isAtPeak(block) ? 2 : 1));
  if (across) return blocks[picked.index + across] ?? picked;
  const distance = (block) => up * (block.offset - picked.offset);
  const beside = (block) => block.start < picked.end && picked.start < block.end;
  const candidates = blocks.filter((block) => beside(block) && distance(block) > 0);
  return best(candidates, (block) => -distance(block)) ?? picked;
}

function listenToKeysAndButtons(map) {
  const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
  const zoomIn = () => map.zoom(1 / 2);
  const zoomOut = () => map.zoom(2);
  const reset = () => map.show({});
  const showPeak = () => map.showPeak();
  const choose = (axes) => () => ($("map-axes").value = axes);
  const KEYS = {
    "+": zoomIn,
    "=": zoomIn,
    "-": zoomOut,
    0: reset,
    p: showPeak,
    t: choose("time"),
    a: choose("address"),
    b: choose("both axes"),
    escape: () => map.pick(null),
  };
  map.container.onkeydown = (event) => {
    const [arrow, action] = [ARROWS[event.key], KEYS[event.key.toLowerCase()]];
    if (!(arrow || action) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (action) action();
    else if (event.shiftKey) map.pan(...arrow);
    else map.pick(neighbour(map, ...arrow));
    // The details would otherwise cover the foot of the map.
    $("map-view").scrollIntoView({ block: "nearest" });
  };
  $("map-peak").onclick = showPeak;
  $("map-in").onclick = zoomIn;
  $("map-out").onclick = zoomOut;
  $("map-reset").onclick = reset;
  $("map-previous").onclick = () => map.pick(neighbour(map, -1, 0));
  $("map-next").onclick = () => map.pick(neighbour(map, 1, 0));
  $("map-strategy").onchange = () => map.load();
  $("map-colour").onchange = () => map.draw();
}
