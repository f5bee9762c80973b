// Counts by category.

import { svg } from "../dom.js";
import * as format from "../format.js";
import { drawing, MARGIN, text, valueAxis } from "./frame.js";

const HEIGHT = 170;
const CHARACTER_WIDTH = 7;

/** `bars` are pairs of a name and a count of `noun`. */
export function barPlot(label, bars, noun) {
  const describe = ([name, count]) => `${name}: ${format.plural(count, noun)}`;
  const spoken = `${label}. ${bars.filter(([, count]) => count).map(describe).join(", ")}`;
  return drawing(spoken, HEIGHT, (width) => {
    const bottom = HEIGHT - MARGIN.bottom;
    const { y, grid } = valueAxis(Math.max(0, ...bars.map(([, count]) => count)), width, bottom, format.number, 1);
    const slot = (width - MARGIN.left - MARGIN.right) / bars.length;
    const thickness = Math.min(slot * 0.72, 44);
    const labelEvery = Math.ceil(Math.max(...bars.map(([name]) => name.length * CHARACTER_WIDTH + 8)) / slot);
    return [
      grid,
      bars.map(([name, count], place) => {
        const x = MARGIN.left + slot * (place + 0.5);
        const height = count && Math.max(bottom - y(count), 1.5);
        return [
          svg("rect.first", { x: x - thickness / 2, y: bottom - height, width: thickness, height, rx: 2 },
            svg("title", describe([name, count]))),
          place % labelEvery === 0 && text(x, HEIGHT - 6, name),
        ];
      }),
      !bars.length && text((MARGIN.left + width) / 2, bottom / 2 + 8, "No requests yet"),
    ];
  });
}
