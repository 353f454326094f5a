"""Interfaces and small tools that every layer shares. No torch."""
