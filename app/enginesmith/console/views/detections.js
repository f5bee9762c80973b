// A detector's boxes, drawn on their pictures.

import { h, svg } from "../dom.js";
import * as format from "../format.js";
import { table } from "../widgets.js";

const SHOWN_PICTURES = 8;
const SHOWN_BOXES = 50;
const COLOURS = ["first", "second", "third", "refused"];

export function detectionsOf({ detections, pictures: sizes }, files) {
  const hidden = detections.length - SHOWN_PICTURES;
  return [
    detections.slice(0, SHOWN_PICTURES).map((all, place) => {
      const [file, found] = [files[place], all.slice(0, SHOWN_BOXES)];
      const rows = found.map(({ label, index, score, box }) => [h("p.prose", label ?? index), format.score(score), box.map(Math.round).join(", ")]);
      return h("div.output", { role: "group", "aria-label": `Detections in ${file?.name ?? `row ${place}`}` },
        h("div.row", h("h3", file?.name ?? `Row ${place}`), h("span.muted", format.plural(all.length, "object"))),
        file && drawing(file, sizes[place], found),
        rows.length > 0 && table(["Class", "Score", "Box"], rows));
    }),
    hidden > 0 && h("p.muted", `And ${format.plural(hidden, "more picture")}.`),
  ];
}

function drawing(file, { width, height }, found) {
  const [href, size] = [URL.createObjectURL(file), Math.max(width, height) / 36];
  return svg("svg.boxes", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${file.name}, with its boxes` },
    svg("image", { href, width, height, onload: () => URL.revokeObjectURL(href) }),
    found.toReversed().map(({ label, index, box: [x, y, right, bottom] }) => svg(`g.${COLOURS[index % COLOURS.length]}`,
      svg("rect", { x, y, width: right - x, height: bottom - y }),
      svg("text", { x: x + size / 4, y: y + size, "font-size": size }, label ?? index))));
}
