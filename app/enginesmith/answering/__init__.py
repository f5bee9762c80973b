"""The path from a request's body to its reply, which API processes and builds share."""
