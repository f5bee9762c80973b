"""HTTP below the routes: the connection, the body, keys and errors."""
