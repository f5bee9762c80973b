// Light or dark: the system's choice, until the button is pressed.

const STORED = "enginesmith.theme";
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

export function offerThemes(button) {
  const other = () => {
    const current = localStorage.getItem(STORED) ?? (prefersDark.matches ? "dark" : "light");
    return current === "dark" ? "light" : "dark";
  };
  function apply() {
    document.documentElement.style.colorScheme = localStorage.getItem(STORED);
    button.textContent = other() === "dark" ? "Dark theme" : "Light theme";
  }
  button.onclick = () => {
    localStorage.setItem(STORED, other());
    apply();
  };
  prefersDark.onchange = apply;
  apply();
}
