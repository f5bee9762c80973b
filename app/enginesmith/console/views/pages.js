// A list that the API gives in pages.

import { action } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { live } from "../live.js";

export function pagedList(signal, url, render) {
  let pages = 1;

  async function load() {
    const items = [];
    let next = null;
    for (let page = 0; page < pages && (!page || next); page++) {
      const found = await get(`${url}?limit=50${next ? `&cursor=${encodeURIComponent(next)}` : ""}`, signal);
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
