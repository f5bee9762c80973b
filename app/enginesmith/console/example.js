// Makes up inputs that a profile accepts.

// Up to this many values, an input has its optimal size, which looks more like real use.
const READABLE_VALUES = 128;

const volume = (shape) => shape.reduce((product, size) => product * size, 1);

export function exampleSize(inputs, profile) {
  return shapesFor(inputs, profile).reduce((total, shape) => total + volume(shape), 0);
}

/** The `inputs` of a request, as JSON text with a line for each. */
export function exampleText(inputs, profile) {
  const shapes = shapesFor(inputs, profile);
  const lines = inputs.map((input, place) => {
    const [shape, range] = [shapes[place], profile[input.name]];
    let index = 0;
    const next = () => (range.values ? range.opt[index++] : valueOf(input, index++));
    const nest = ([size, ...rest]) => (size === undefined ? next() : Array.from({ length: size }, () => nest(rest)));
    // Nested lists cannot tell the sizes that follow an empty axis.
    const tensor = volume(shape) ? nest(shape) : { shape, data: [] };
    return `  ${JSON.stringify(input.name)}: ${JSON.stringify(tensor).replaceAll(",", ", ")}`;
  });
  return `{\n${lines.join(",\n")}\n}`;
}

/** All inputs take the same corner of the profile, so that sizes which must agree do. */
function shapesFor(inputs, profile) {
  const at = (corner) => inputs.map(({ name, shape }) => {
    const range = profile[name];
    if (range.values) return shape;
    return range[corner].map((size, axis) => (axis ? size : Math.min(size, Math.max(range.min[0], 1))));
  });
  const isEmpty = at("min").every((shape) => !volume(shape));
  return isEmpty || at("opt").every((shape) => volume(shape) <= READABLE_VALUES) ? at("opt") : at("min");
}

function valueOf({ name, datatype }, index) {
  if (datatype === "BOOL") return true;
  // A table of token types may have one row only. One suits ids, masks and lengths.
  if (datatype.includes("INT")) return /type|segment/i.test(name) ? 0 : 1;
  return (((index * 7) % 9) + 1) / 10;
}
