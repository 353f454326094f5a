"""Configs that come with a claim, and the means to check it. Listing them needs no torch."""
