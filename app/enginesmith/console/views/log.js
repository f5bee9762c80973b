// A build's log, as it is written.

import { copyButton } from "../actions.js";
import { path, send } from "../api.js";
import { h } from "../dom.js";
import { card } from "../widgets.js";

const RETRY_MS = 2000;

/** `of(build)` gives the card, and tells it how far the build is. */
export function logCard(signal, id) {
  const log = h("pre.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Build log" });
  const element = card("Log", { actions: copyButton("Copy the log", log) }, log);
  let following, stage;

  // Not EventSource, which cannot send a key.
  async function follow(until) {
    const response = await send(path`builds/${id}/logs?follow=true`, { signal: until });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    // Each connection starts from the top, and what is shown stays as it is.
    let shown = log.textContent.length;
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 24;
      if (piece.value.length > shown) log.append(piece.value.slice(shown));
      shown = Math.max(shown - piece.value.length, 0);
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    }
  }

  /** A service that stops ends the stream too, so only that of a finished build is whole. */
  async function keepFollowing(until, isFinished) {
    const error = await follow(until).catch((error) => error);
    const isOver = error ? error.status >= 400 && error.status < 500 : isFinished;
    if (!until.aborted && !isOver) setTimeout(keepFollowing, RETRY_MS, until, isFinished);
  }

  /** A connection may stall without a word, so each new phase opens another. */
  function of(build) {
    if (stage !== (stage = `${build.state} ${build.progress.phase}`)) {
      following?.abort();
      following = new AbortController();
      keepFollowing(AbortSignal.any([signal, following.signal]), Boolean(build.finished_at));
    }
    return element;
  }

  return { of };
}
