"""The OpenAPI document: what FastAPI derives, completed with all that is read by hand."""
