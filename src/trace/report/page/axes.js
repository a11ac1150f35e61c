// The frame that both charts share: time across, bytes up.

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// About `wanted` round numbers from `low` to `high`, at least `least` apart.
function ticks(low, high, wanted, least) {
  const rough = Math.max((high - low) / wanted, least);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

// Shows the times `from` to `to` and the bytes `low` to `high` in `container`.
class Frame {
  constructor(container, view) {
    Object.assign(this, view, { container, left: 58, top: 36 });
    this.width = container.clientWidth - this.left - 14;
    this.height = container.clientHeight - this.top - 42;
    this.right = this.left + this.width;
    this.bottom = this.top + this.height;
  }

  x(time) {
    return this.left + ((time - this.from) / (this.to - this.from)) * this.width;
  }

  y(offset) {
    return this.bottom - ((offset - this.low) / (this.high - this.low)) * this.height;
  }

  // The point of the plot that is nearest to the pointer, in pixels and in the chart's units.
  locate(event) {
    const box = this.container.getBoundingClientRect();
    const [rawX, rawY] = [event.clientX - box.left, event.clientY - box.top];
    const [x, y] = [clamp(rawX, this.left, this.right), clamp(rawY, this.top, this.bottom)];
    const time = this.from + ((x - this.left) / this.width) * (this.to - this.from);
    const offset = this.low + ((this.bottom - y) / this.height) * (this.high - this.low);
    return { x, y, time, offset, inside: x === rawX && y === rawY };
  }

  // With `ruled`, the ticks of the bytes reach across the plot.
  axes(title, ruled) {
    const { left, right, top, bottom } = this;
    const line = (kind, x1, y1, x2, y2) => svg("line", { class: kind, x1, y1, x2, y2 });
    const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
    const power = unitPower(this.high);
    const unit = 1024 ** power;
    const parts = [
      text(0, 12, "start", `${title} (${UNITS[power]})`),
      text((left + right) / 2, bottom + 36, "middle", "Time (allocations so far)"),
    ];
    for (const tick of ticks(this.low / unit, this.high / unit, 7, 1 / unit)) {
      const y = this.y(tick * unit);
      parts.push(ruled ? line("grid", left, y, right, y) : line("axis", left - 4, y, left, y));
      parts.push(text(left - 7, y + 4, "end", count(tick)));
    }
    for (const tick of ticks(this.from, this.to, Math.max(this.width / 90, 3), 1)) {
      const x = this.x(tick);
      parts.push(line("axis", x, bottom, x, bottom + 4));
      parts.push(text(x, bottom + 18, x > right - 20 ? "end" : "middle", count(tick)));
    }
    return [
      ...parts,
      line("axis", left, top, left, bottom),
      line("axis", left, bottom, right, bottom),
    ];
  }

  // Marks the peak of the live bytes, if it is in view, with a line that reaches `depth` into the plot.
  peakMarker(depth = this.height) {
    const x = this.x(profile.peak.time + 0.5);
    if (x < this.left || x > this.right) return [];
    const anchor = x > this.right - 14 ? "end" : "middle";
    const label = { class: "marker-label", x, y: this.top - 9, "text-anchor": anchor };
    return [
      svg("line", { class: "marker", x1: x, x2: x, y1: this.top - 6, y2: this.top + depth }),
      svg("text", label, "peak"),
    ];
  }
}
