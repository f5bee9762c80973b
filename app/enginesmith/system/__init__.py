"""The host: settings, logs, child processes, limits and temporary folders."""
