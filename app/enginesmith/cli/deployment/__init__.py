"""Brings a server to a declared set of models: for `apply` and for `import`."""
