"""The check of an upload, in a child of the API process."""
