"""Trains the miniature model `demo`. This folder is not part of the installed package."""
