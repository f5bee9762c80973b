// Gives a request to start from: the upload's own example, or made-up inputs that a profile accepts.

import { get, path } from "./api.js";

// Up to this many values, an input has its optimal size, which looks more like real use.
const READABLE_VALUES = 128;
// A picture's smallest size may be one pixel.
const LEAST_SIDE = 32;
// More would keep the page waiting.
const MOST_EXAMPLE_BYTES = 2 ** 24;
const SHOWN_TEXTS = 5;
const TEXTS = ["hello world", "an example"];

// The model's own default suits it better than any made-up value.
const required = (inputs) => inputs.filter(({ optional }) => !optional);
const volume = (shape) => shape.reduce((product, size) => product * size, 1);

/** Reads a version's first example, for each way to give inputs. Null if it has none, or the key may not read them. */
export async function uploadedExample({ name, version, examples: file }, signal) {
  if (!file || file.bytes > MOST_EXAMPLE_BYTES) return null;
  const examples = await get(path`models/${name}/versions/${version}/examples`, signal).catch(() => null);
  if (!examples) return null;
  const { inputs } = examples[0].request;
  const texts = examples.flatMap(({ request }) => request.inputs.text ?? []).slice(0, SHOWN_TEXTS);
  const pictures = Object.entries(inputs).map(([input, value]) => [input, [value].flat().filter((one) => one?.b64).map(asFile)]);
  return { json: JSON.stringify(inputs), texts, pictures: new Map(pictures) };
}

function asFile({ b64 }, place) {
  const digits = b64.replace(/^\s*data:[^,]*,/i, "").replaceAll("-", "+").replaceAll("_", "/");
  return new File([Uint8Array.from(atob(digits), (one) => one.charCodeAt(0))], `example-${place + 1}`, { type: "image/*" });
}

/** Stands in for the profile that a pipeline lacks. */
export function leastProfile(inputs) {
  const least = (shape) => shape.map((size) => (size < 0 ? 1 : size));
  return Object.fromEntries(inputs.map(({ name, shape }) => [name, { min: least(shape), opt: least(shape) }]));
}

export function exampleSize(inputs, profile) {
  const shapes = shapesFor(inputs, profile);
  return required(inputs).reduce((total, { name }) => total + volume(shapes.get(name)), 0);
}

/** The `inputs` of a request, as JSON text with a line for each. */
export function exampleText(inputs, profile) {
  const shapes = shapesFor(inputs, profile);
  const lines = required(inputs).map((input) => {
    const [shape, range] = [shapes.get(input.name), profile[input.name]];
    let index = 0;
    const next = () => (range.values ? range.opt[index++] : valueOf(input, index++));
    const nest = ([size, ...rest]) => (size === undefined ? next() : Array.from({ length: size }, () => nest(rest)));
    // Nested lists cannot tell the sizes that follow an empty axis.
    const tensor = volume(shape) ? nest(shape) : { shape, data: [] };
    return `  ${JSON.stringify(input.name)}: ${JSON.stringify(tensor).replaceAll(",", ", ")}`;
  });
  return `{\n${lines.join(",\n")}\n}`;
}

/** By name. All inputs take the same corner of the profile, so that sizes which must agree do. */
function shapesFor(inputs, profile) {
  const [smallest, best] = ["min", "opt"].map((corner) => shapesAt(corner, inputs, profile));
  const volumes = (shapes) => required(inputs).map(({ name }) => volume(shapes.get(name)));
  const isEmpty = volumes(smallest).every((values) => !values);
  return isEmpty || volumes(best).every((values) => values <= READABLE_VALUES) ? best : smallest;
}

/** With as few rows as the profile takes. */
function shapesAt(corner, inputs, profile) {
  const batches = inputs.some(({ batch_axis }) => batch_axis !== null);
  const shapes = new Map(inputs.map(({ name, shape, batch_axis, axis_rules }) => {
    const range = profile[name];
    if (range.values) return [name, shape];
    const sizes = [...range[corner]];
    const rows = batches ? batch_axis : 0;
    const sides = [...shape.keys()].filter((axis) => axis !== rows && shape[axis] < 0 && sizes[axis] > 0);
    if (shape.length === 4 && sides.length === 2 && sides[1] === sides[0] + 1) {
      for (const axis of sides) sizes[axis] = Math.max(sizes[axis], Math.min(LEAST_SIDE, range.opt[axis]));
    }
    if (rows in sizes) sizes[rows] = Math.min(sizes[rows], Math.max(range.min[rows], 1));
    for (const { axis, multiple_of } of axis_rules) sizes[axis] = Math.ceil(sizes[axis] / multiple_of) * multiple_of;
    return [name, sizes];
  }));
  for (const { name, axis_rules } of inputs) {
    for (const { axis, sum_of, product_of, times, offset, divisor } of axis_rules) {
      const parts = [...sum_of, ...product_of].map((part) => shapes.get(part.input)[part.axis]);
      if (!parts.length) continue;
      const combined = parts.reduce((total, size) => (sum_of.length ? total + size : total * size));
      shapes.get(name)[axis] = Math.floor((times * combined + offset) / divisor);
    }
  }
  return shapes;
}

function valueOf({ name, datatype }, index) {
  if (datatype === "BYTES") return TEXTS[index % TEXTS.length];
  if (datatype === "BOOL") return true;
  // A table of token types may have one row only. One suits ids, masks and lengths.
  if (datatype.includes("INT")) return /type|segment/i.test(name) ? 0 : 1;
  return (((index * 7) % 9) + 1) / 10;
}
