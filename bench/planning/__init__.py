"""Choosing a layout from arithmetic and measurements, with no GPU and no download."""
