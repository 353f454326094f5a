"""Collecting experience: the collector that a worker holds, and the back end that drives them all."""
