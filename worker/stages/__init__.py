"""The stages of a job: prepare, generate and finish. Only the middle one uses the GPUs."""
