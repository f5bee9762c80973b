// Calls the service, with the key if one was given. Paths are relative, so a proxy may add a prefix.

import { h } from "./dom.js";

const KEY = "enginesmith.key";
const PATIENCE_MS = 10_000;
const UNREACHABLE = "The service does not answer. Check that it is running.";

export class ApiError extends Error {
  constructor(status, body) {
    // OpenAI's routes wrap the message in an object.
    super(body.error?.message ?? body.error ?? `The service answered with status ${status}.`);
    this.status = status;
    this.findings = body.findings ?? [];
  }
}

// Settles once the key that is being made has come, and is this tab's if it was the first.
let makingKey;

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

/** A template tag that escapes each value as one segment: path`models/${name}`. */
export const path = (texts, ...values) => String.raw(texts, ...values.map(encodeURIComponent));

export function get(url, signal) {
  const limit = AbortSignal.timeout(PATIENCE_MS);
  return call("GET", url, undefined, signal ? AbortSignal.any([signal, limit]) : limit).catch((error) => {
    throw limit.aborted && !signal?.aborted ? new ApiError(0, { error: UNREACHABLE }) : error;
  });
}

export async function call(method, url, value, signal) {
  const response = await send(url, { method, body: JSON.stringify(value), signal });
  return response.status === 204 ? null : response.json();
}

/** Makes a named key. The first one closes an open service, so this tab signs in with it. */
export function makeKey(wanted) {
  const isFirst = !hasKey();
  const made = call("POST", "keys", wanted).then((key) => (isFirst && setKey(key.key), key));
  makingKey = made.catch(() => {});
  return made;
}

export async function send(url, options) {
  const key = sessionStorage.getItem(KEY);
  const headers = { ...authorization(), ...options.headers };
  if (typeof options.body === "string") headers["Content-Type"] = "application/json";
  const response = await fetch(url, { ...options, headers, cache: "no-store" }).catch((error) => {
    throw error.name === "AbortError" ? error : new ApiError(0, { error: UNREACHABLE });
  });
  if (response.status === 401) {
    // It may have crossed the first key or a sign-in, and then says nothing of the present key.
    if (url !== "keys") await makingKey; // That request would wait for itself.
    if (hasKey() && key !== sessionStorage.getItem(KEY)) return send(url, options);
  }
  if (!response.ok) throw refusal(response.status, await response.json().catch(() => null));
  return response;
}

/** Only XMLHttpRequest reports how much of a body has left. */
export function upload(url, form, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", url);
    request.responseType = "json";
    for (const header of Object.entries(authorization())) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded, event.total);
    request.onload = () =>
      request.status < 300 ? resolve(request.response) : reject(refusal(request.status, request.response));
    request.onerror = () =>
      reject(new ApiError(0, { error: "The upload broke off. Check that the service is running, and that the files have not changed." }));
    request.onabort = () => reject(signal.reason);
    signal.addEventListener("abort", () => request.abort());
    request.send(form);
  });
}

/** As much of a File as reading a model's outline needs. Only the slices are fetched. */
export function remoteFile(url, size) {
  const read = (start, end) => send(url, { headers: { Range: `bytes=${start}-${Math.min(end, size) - 1}` } });
  return { size, slice: (start, end) => ({ arrayBuffer: async () => (await read(start, end)).arrayBuffer() }) };
}

/** A link can neither carry a key nor rename a file, so for those it is fetched first. */
export async function download(url, rename) {
  if (!hasKey() && !rename) return h("a", { href: url, download: true }).click();
  const response = await send(url, {});
  const [, name] = response.headers.get("Content-Disposition").match(/filename="(.+)"/);
  save(await response.blob(), rename ? rename(name) : name);
}

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function authorization() {
  if (!hasKey()) return {};
  // A header holds bytes, and the service compares a key's UTF-8.
  const bytes = new TextEncoder().encode(sessionStorage.getItem(KEY));
  return { Authorization: `Bearer ${String.fromCharCode(...bytes)}` };
}

function refusal(status, body) {
  if (status === 401) dispatchEvent(new Event("unauthorized"));
  return new ApiError(status, body ?? {});
}
