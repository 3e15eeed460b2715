"""Trains the miniature model `demo`. Not part of the installed package."""
