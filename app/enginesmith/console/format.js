// Numbers, times and shapes, as people read them.

const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const moments = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "numeric", minute: "2-digit",
});
const instants = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "numeric", minute: "2-digit", second: "2-digit",
});
const RUNTIMES = { onnxruntime: "ONNX Runtime", tensorrt: "TensorRT", "tensorrt-rtx": "TensorRT-RTX", python: "Python" };

export const count = (value) => value.toLocaleString("en");
export const number = (value) => rounded.format(value);
export const percent = (share) => `${number(share * 100)}%`;
export const moment = (time) => moments.format(new Date(time));
export const instant = (time) => instants.format(new Date(time));
export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const runtimeName = (name) => RUNTIMES[name] ?? name;
export const shortId = (id) => id.slice(0, 8);

export function bytes(size) {
  const power = size < 1000 ? 0 : Math.min(Math.floor(Math.log10(size) / 3), 4);
  return `${number(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function seconds(value) {
  if (value < 1) return `${number(value * 1000)} ms`;
  if (value < 60) return `${number(value)} s`;
  return `${Math.floor(value / 60)} min ${Math.floor(value % 60)} s`;
}

export function deviation(value) {
  return value === null ? "–" : score(value);
}

export const score = (value) => (value !== 0 && Math.abs(value) < 0.001 ? value.toExponential(1) : number(value));

/** A free dimension shows its name, or "?". */
export function shape(sizes, names = []) {
  if (!sizes) return "any shape";
  return sizes.map((size, axis) => (size < 0 ? (names[axis] ?? "?") : size)).join(" × ") || "scalar";
}

export function runtime({ runtime, backend, device }) {
  const where = backend === "onnxruntime" && device === "gpu" ? " on the GPU" : "";
  return runtime ? `${runtimeName(runtime.name)} ${runtime.version}${where}` : runtimeName(backend);
}
