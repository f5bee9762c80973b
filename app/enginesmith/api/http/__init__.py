"""HTTP below the routes: a thin layer around uvicorn, and bodies, keys and errors."""
