// Fetches the document, asking for a key if the service wants one. The key is never stored.

const gate = document.getElementById("gate");
const keyField = document.getElementById("key");

// Swagger UI would fill every optional field with a made-up value, and send it.
function blankForms(spec) {
  for (const [name, schema] of Object.entries(spec.components.schemas)) {
    for (const field of name.endsWith("Form") ? Object.values(schema.properties) : []) {
      field.examples = [field.type === "array" ? [] : ""];
    }
  }
}

function dropBlankFields(request) {
  for (const [name, value] of request.body instanceof FormData ? [...request.body] : []) {
    if (value === "") request.body.delete(name);
  }
  return request;
}

async function show(key) {
  try {
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const response = await fetch("openapi.json", { headers });
    const spec = await response.json();
    if (!response.ok) throw new Error(spec.error);
    // A proxy may serve all of this under a prefix.
    spec.servers = [{ url: new URL(".", location.href).href.slice(0, -1) }];
    blankForms(spec);
    gate.hidden = true;
    const ui = SwaggerUIBundle({
      spec,
      dom_id: "#document",
      deepLinking: true,
      defaultModelsExpandDepth: 0,
      validatorUrl: null,
      requestInterceptor: dropBlankFields,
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
