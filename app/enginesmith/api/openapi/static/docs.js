// Fetches the document, asking for a key if the service wants one. The key is never stored.

const gate = document.getElementById("gate");
const keyField = document.getElementById("key");

async function show(key) {
  try {
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const response = await fetch("openapi.json", { headers });
    const spec = await response.json();
    if (!response.ok) throw new Error(spec.error);
    // A proxy may serve all of this under a prefix.
    spec.servers = [{ url: new URL(".", location.href).href.slice(0, -1) }];
    gate.hidden = true;
    const ui = SwaggerUIBundle({
      spec,
      dom_id: "#document",
      deepLinking: true,
      defaultModelsExpandDepth: 0,
      validatorUrl: null,
      onComplete: () => key && ui.preauthorizeApiKey("bearer", key),
    });
  } catch (error) {
    document.getElementById("reason").textContent = error.message;
    gate.hidden = false;
    keyField.select();
  }
}

gate.addEventListener("submit", (event) => {
  event.preventDefault();
  show(keyField.value.trim());
});
show("");
