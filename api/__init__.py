"""The HTTP API: thin routes over the job layer."""
