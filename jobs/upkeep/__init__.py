"""Maintenance tasks, which every API and worker process runs in the background."""
