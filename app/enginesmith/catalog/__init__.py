"""Tables, queries, the build queue and the blob store."""
