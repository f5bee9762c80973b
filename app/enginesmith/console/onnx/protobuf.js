// Decodes chosen fields of a protobuf file. The others are stepped over and never read from disk.

const WINDOW_BYTES = 64 * 1024;
// A field's tag and then its length or value: two varints.
const HEADER_BYTES = 20;
const MAX_TEXT_BYTES = 1024 * 1024;
const MAX_DEPTH = 100;
const [VARINT, FIXED64, DELIMITED, FIXED32] = [0, 1, 2, 5];

export class Malformed extends Error {}

/**
 * A schema maps field numbers to [name, kind], where kind is Number, String or another schema.
 * Each name of the result holds a list, since any field may repeat.
 */
export const decode = (file, schema) => readMessage(new Cursor(file), file.size, schema, 0);

async function readMessage(cursor, end, schema, depth) {
  if (depth > MAX_DEPTH) throw new Malformed();
  const message = Object.fromEntries(Object.values(schema).map(([name]) => [name, []]));
  while (cursor.position < end) {
    if (!cursor.holds(HEADER_BYTES)) await cursor.load(HEADER_BYTES);
    const tag = cursor.varint();
    const [number, wire] = [Math.floor(tag / 8), tag % 8];
    if (!number || ![VARINT, FIXED64, DELIMITED, FIXED32].includes(wire)) throw new Malformed();
    const value = wire === VARINT || wire === DELIMITED ? cursor.varint() : null;
    const next = cursor.position + { [VARINT]: 0, [FIXED64]: 8, [DELIMITED]: value, [FIXED32]: 4 }[wire];
    if (next > end) throw new Malformed();
    if (schema[number]) {
      const [name, kind] = schema[number];
      if (wire !== (kind === Number ? VARINT : DELIMITED)) throw new Malformed();
      if (kind === Number) message[name].push(value);
      else if (kind === String) message[name].push(await cursor.text(value));
      else message[name].push(await readMessage(cursor, next, kind, depth + 1));
    }
    cursor.position = next;
  }
  return message;
}

class Cursor {
  position = 0;
  #file;
  #start = 0;
  #window = new Uint8Array();
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });

  constructor(file) {
    this.#file = file;
  }

  holds(size) {
    return Math.min(this.position + size, this.#file.size) <= this.#start + this.#window.length;
  }

  async load(size) {
    this.#start = this.position;
    const slice = this.#file.slice(this.#start, this.#start + Math.max(size, WINDOW_BYTES));
    this.#window = new Uint8Array(await slice.arrayBuffer());
  }

  /** Exact up to 2^53. A negative number comes out near 2^64. */
  varint() {
    for (let value = 0, place = 0; place < 10; place++) {
      const byte = this.#window[this.position++ - this.#start];
      if (byte === undefined) break;
      value += (byte & 127) * 128 ** place;
      if (byte < 128) return value;
    }
    throw new Malformed();
  }

  async text(size) {
    if (size > MAX_TEXT_BYTES) throw new Malformed();
    if (!this.holds(size)) await this.load(size);
    const offset = this.position - this.#start;
    return this.#decoder.decode(this.#window.subarray(offset, offset + size));
  }
}
