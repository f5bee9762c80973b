// Draws a detector's objects on their pictures, and lists them.

import { fill, h, svg } from "../dom.js";
import * as format from "../format.js";
import { table } from "../widgets.js";
import { areaOf, pathOf } from "./masks.js";
import { uprightOf } from "./upright.js";

const SHOWN_PICTURES = 8;
const LISTED_OBJECTS = 50;
const DRAWN_OBJECTS = 300;
// A key point with a lower score is hidden, or outside the picture.
const SEEN = 0.5;
const COLOURS = ["first", "second", "third", "refused"];

const seen = (keypoints) => keypoints.filter(([, , score = 1]) => score >= SEEN);
const degrees = (angle) => (angle * 180) / Math.PI;

// The fields that only some detectors give: each with its column's heading, and its summary.
const EXTRAS = [
  ["mask", "Mask", (mask) => format.plural(areaOf(mask), "pixel")],
  ["keypoints", "Key points", (keypoints) => `${seen(keypoints).length} of ${keypoints.length} seen`],
  ["angle", "Angle", (angle) => `${degrees(angle).toFixed(1)}°`],
];

export function detectionsOf({ detections, pictures: sizes }, files) {
  const hidden = detections.length - SHOWN_PICTURES;
  return [
    detections.slice(0, SHOWN_PICTURES).map((found, place) => {
      const file = files[place];
      const drawn = file ? `, and ${found.length > DRAWN_OBJECTS ? DRAWN_OBJECTS : "all"} are drawn` : "";
      return h("div.output", { role: "group", "aria-label": `Detections in ${file?.name ?? `row ${place}`}` },
        h("div.row", h("h3", file?.name ?? `Row ${place}`), h("span.muted", format.plural(found.length, "object"))),
        file && drawing(file, sizes[place], found.slice(0, DRAWN_OBJECTS)),
        found.length > 0 && listing(found.slice(0, LISTED_OBJECTS)),
        found.length > LISTED_OBJECTS && h("p.muted", `The best ${LISTED_OBJECTS} of ${found.length} are listed${drawn}. Save the answer for the rest.`));
    }),
    hidden > 0 && h("p.muted", `And ${format.plural(hidden, "more picture")}.`),
  ];
}

function listing(found) {
  const extras = EXTRAS.filter(([key]) => key in found[0]);
  return table(["Class", "Score", "Box", ...extras.map(([, heading]) => heading)], found.map((one) => [
    h("p.prose", one.label ?? one.index), format.score(one.score), one.box.map(Math.round).join(", "),
    ...extras.map(([key, , summary]) => summary(one[key])),
  ]));
}

function drawing(file, { width, height }, found) {
  const [backdrop, note] = [svg("g"), h("p.muted", { hidden: true })];
  function showBlank() {
    fill(backdrop, svg("path.blank", { d: `M0 0H${width}V${height}H0z` }));
    fill(note, "This browser cannot show the picture, so its objects are drawn on a blank of its size.").hidden = false;
  }
  uprightOf(file, width, height).then(({ blob, attributes }) => {
    const href = URL.createObjectURL(blob);
    const release = () => URL.revokeObjectURL(href);
    fill(backdrop, svg("image", { href, ...attributes, onload: release, onerror: () => (release(), showBlank()) }));
  }, showBlank);
  return [
    svg("svg.boxes", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${file.name}, with its boxes` },
      backdrop,
      found.toReversed().map((one) => object(one, Math.max(width, height) / 36))),
    note,
  ];
}

function object({ label, index, box: [x, y, right, bottom], mask, keypoints = [], angle }, size) {
  const transform = angle ? `rotate(${degrees(angle)} ${(x + right) / 2} ${(y + bottom) / 2})` : null;
  return svg(`g.${COLOURS[index % COLOURS.length]}`, { transform },
    mask && svg("path.mask", { d: pathOf(mask) }),
    svg("rect", { x, y, width: right - x, height: bottom - y }),
    seen(keypoints).map(([cx, cy]) => svg("circle", { cx, cy, r: size / 4 })),
    svg("text", { x: x + size / 4, y: y + size, "font-size": size }, label ?? index));
}
