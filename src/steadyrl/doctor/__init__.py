"""Says why training goes badly: evidence in the rows, checks that read it, and findings with remedies."""
