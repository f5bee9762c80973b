// A list that the API gives in pages.

import { action } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { live } from "../live.js";

export function pagedList(signal, url, render, filters = {}) {
  let pages = 1;

  async function load() {
    const items = [];
    let next = null;
    for (let page = 0; page < pages && (!page || next); page++) {
      const query = new URLSearchParams({ limit: 50, ...filters, ...(next && { cursor: next }) });
      const found = await get(`${url}?${query}`, signal);
      items.push(...found.items);
      next = found.next;
    }
    return { items, next };
  }

  return live(signal, load, ({ items, next }) => [
    h("div.card", render(items)),
    next && h("div", action("Show more", () => pages++)),
  ]);
}
