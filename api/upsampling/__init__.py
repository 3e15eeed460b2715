"""Turns short prompts into structured ones, through the language model in the settings."""
