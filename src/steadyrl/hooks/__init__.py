"""Everything that a run does besides collecting and learning."""
