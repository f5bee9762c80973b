"""Every option of an upload: the engine's, those of each task family, and the version's."""
