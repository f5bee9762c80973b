// Shows in the top bar which key this tab is signed in with.

const [label, signOut] = ["#signed-in", "#sign-out"].map((id) => document.querySelector(id));

/** `name` is null if the tab has no key. */
export function showSignedIn(name) {
  label.textContent = label.title = name ? `Signed in with ${name}` : "";
  signOut.hidden = !name;
}

export const isSignedInWith = (name) => label.textContent === `Signed in with ${name}`;
