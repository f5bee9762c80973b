"""The runner process: it holds one engine, and batches the requests for it."""
