"""Stored episodes: reading them as people have them, and keeping them as mapped columns. It needs no torch."""
