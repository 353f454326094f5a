"""Envs in another language or interpreter, served by a process of their own."""
