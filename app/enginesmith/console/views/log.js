// A build's log, as it is written.

import { copyButton } from "../actions.js";
import { path, send } from "../api.js";
import { h } from "../dom.js";
import { card } from "../widgets.js";

const RETRY_MS = 2000;

export function logCard(signal, id) {
  const log = h("pre.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Build log" });

  // Not EventSource, which cannot send a key.
  async function follow() {
    const response = await send(path`builds/${id}/logs?follow=true`, { signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    log.replaceChildren();
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 24;
      log.append(piece.value);
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    }
  }

  function keepFollowing() {
    follow().catch((error) => {
      const isRefused = error.status >= 400 && error.status < 500;
      if (!signal.aborted && !isRefused) setTimeout(keepFollowing, RETRY_MS);
    });
  }

  keepFollowing();
  return card("Log", { actions: copyButton("Copy the log", log) }, log);
}
