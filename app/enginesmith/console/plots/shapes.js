// The sizes that requests had in one dimension, above the range that each profile allows.

import { spanOf } from "../dimensions.js";
import { svg } from "../dom.js";
import * as format from "../format.js";
import { drawing, MARGIN, text, valueAxis } from "./frame.js";

const [BARS_BOTTOM, RANGES_TOP, RANGE_HEIGHT] = [104, 142, 28];

export function shapePlot(dimension, traffic) {
  const sizes = sizesSeen(dimension, traffic.shapes);
  const rangesOf = (profiles, kind) =>
    Object.entries(profiles).map(([name, profile]) => ({ name, kind, span: spanOf(profile, dimension) }));
  const ranges = [...rangesOf(traffic.profiles, "second"), ...rangesOf(traffic.suggested_profiles, "third")]
    .filter(({ span }) => span);
  const largest = Math.max(2, ...sizes.keys(), ...ranges.flatMap(({ span }) => span));
  const doublings = Math.ceil(Math.log2(largest));
  const label = `Requests by ${dimension.label}. ${[...sizes].map(describeSize).join(", ")}`;

  return drawing(label, RANGES_TOP + ranges.length * RANGE_HEIGHT - 8, (width) => {
    const [left, right] = [MARGIN.left + 8, width - MARGIN.right - 8];
    const x = (size) => left + (Math.log2(Math.max(size, 1)) / doublings) * (right - left);
    const highest = Math.max(0, ...[...sizes.values()].map(({ requests }) => requests));
    const { y, grid } = valueAxis(highest, width, BARS_BOTTOM, format.number, 1);
    const tickEvery = Math.ceil((doublings * 44) / (right - left));
    const ticks = Array.from({ length: Math.floor(doublings / tickEvery) + 1 }, (_, tick) => 2 ** (tick * tickEvery));

    function bar([size, { requests, refused }]) {
      const thickness = Math.min(Math.max((x(size + 1) - x(size)) * 0.7, 3), 10);
      const part = (colour, count) => {
        const height = Math.max(BARS_BOTTOM - y(count), 2);
        return count > 0 && svg(`rect.${colour}`, { x: x(size) - thickness / 2, y: BARS_BOTTOM - height, width: thickness, height, rx: 1 });
      };
      return svg("g", svg("title", describeSize([size, { requests, refused }])), part("first", requests), part("refused", refused));
    }

    function range({ name, kind, span: [low, best, high] }, row) {
      const [top, start, end] = [RANGES_TOP + row * RANGE_HEIGHT, x(low), high < 0 ? right + 8 : x(high)];
      const words = `${name}: ${low === high ? low : `${low} to ${high < 0 ? "any" : high}`}`;
      return svg(`g.range.${kind}`,
        start < width / 2 ? text(start - 4, top - 2, words, "start") : text(end + 4, top - 2, words, "end"),
        svg("rect", { x: start - 4, y: top + 3, width: end - start + 8, height: 8, rx: 4 }),
        svg("circle", { cx: x(best), cy: top + 7, r: 4 }, svg("title", `Optimal: ${best}`)));
    }

    return [grid, [...sizes].map(bar), ticks.map((size) => text(x(size), BARS_BOTTOM + 16, size)), ranges.map(range)];
  });
}

function sizesSeen({ places: [{ input, axis }] }, shapes) {
  const sizes = new Map();
  for (const { inputs, requests, refused } of shapes) {
    const size = inputs[input.name]?.[axis];
    if (size === undefined) continue;
    const before = sizes.get(size) ?? { requests: 0, refused: 0 };
    sizes.set(size, { requests: before.requests + requests, refused: before.refused + refused });
  }
  return sizes;
}

function describeSize([size, { requests, refused }]) {
  return `${size}: ${format.plural(requests, "request")}${refused ? ` (${format.count(refused)} refused)` : ""}`;
}
