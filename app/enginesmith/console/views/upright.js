// The service turns every picture upright. Browsers do so for a JPEG, but differ for WebP and PNG.

const ORIENTATION_TAG = 0x0112;
// By EXIF orientation: the first four numbers of the SVG matrix that turns a picture upright.
const TURNS = { 2: [-1, 0, 0, 1], 3: [-1, 0, 0, -1], 4: [1, 0, 0, -1], 5: [0, 1, 1, 0], 6: [0, 1, -1, 0], 7: [0, -1, -1, 0], 8: [0, -1, 1, 0] };

/** Returns a copy that no browser turns, and the attributes that show it upright at this size. */
export async function uprightOf(file, width, height) {
  const view = new DataView(await file.arrayBuffer());
  const found = orientationIn(view);
  const turn = TURNS[found?.value];
  if (!turn) return { blob: file, attributes: { width, height } };
  view.setUint16(found.place, 1, found.isLittle);
  // A PNG's chunk has a checksum, so it is cut out. A WebP's header counts its bytes, so it stays.
  const parts = found.chunk.isPng ? [view.buffer.slice(0, found.chunk.start - 8), view.buffer.slice(found.chunk.end + 4)] : [view];
  const [a, b, c, d] = turn;
  const transform = `matrix(${turn} ${a + c < 0 ? width : 0} ${b + d < 0 ? height : 0})`;
  return { blob: new Blob(parts), attributes: { width: a ? width : height, height: a ? height : width, transform } };
}

const wordAt = (view, place) => String.fromCharCode(...new Uint8Array(view.buffer, place, 4));

function orientationIn(view) {
  try {
    const chunk = exifChunk(view);
    if (!chunk) return null;
    const start = chunk.start + (wordAt(view, chunk.start) === "Exif" ? 6 : 0);
    const isLittle = wordAt(view, start).startsWith("II");
    const tags = start + view.getUint32(start + 4, isLittle);
    for (let index = 0; index < view.getUint16(tags, isLittle); index++) {
      const entry = tags + 2 + 12 * index;
      const [place, isWanted] = [entry + 8, view.getUint16(entry, isLittle) === ORIENTATION_TAG];
      if (isWanted) return { chunk, place, isLittle, value: view.getUint16(place, isLittle) };
    }
  } catch (error) {
    // The service passes over damaged EXIF data too.
    if (!(error instanceof RangeError)) throw error;
  }
  return null;
}

function exifChunk(view) {
  const isPng = wordAt(view, 0).endsWith("PNG");
  if (!isPng && wordAt(view, 8) !== "WEBP") return null;
  for (let place = isPng ? 8 : 12; place < view.byteLength; ) {
    const [name, size] = isPng ? [wordAt(view, place + 4), view.getUint32(place)] : [wordAt(view, place), view.getUint32(place + 4, true)];
    const [start, end] = [place + 8, place + 8 + size];
    if (name.toUpperCase() === "EXIF") return { start, end, isPng };
    place = end + (isPng ? 4 : size % 2);
  }
  return null;
}
