// Writes a request as a curl command for a POSIX shell.

import { hasKey } from "./api.js";

const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** `body` is JSON text, or @ and a file name. */
export const jsonCommand = (body, route) => command([`--json ${quote(body)}`], route);

export function formCommand(form) {
  return command([...form].map(([name, value]) => `-F ${quote(`${name}=${value instanceof File ? attach(value) : value}`)}`));
}

/** curl itself splits a file name at "," and ";", unless it is in double quotes. */
function attach({ name }) {
  return /^[\w.-]{2,}$/.test(name) ? `@${name}` : `@"./${name.replace(/["\\]/g, "\\$&")}"`;
}

function command(options, route = "infer") {
  // The key is left to the shell, so that a shared line or screenshot does not hold it.
  const key = hasKey() ? ['-H "Authorization: Bearer $ENGINESMITH_KEY"'] : [];
  return [`curl ${quote(new URL(route, document.baseURI).href)}`, ...key, ...options].join(" \\\n  ");
}
