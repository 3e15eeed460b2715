"""Reads users' images and videos, writes clips, and checks each clip before it is stored."""
