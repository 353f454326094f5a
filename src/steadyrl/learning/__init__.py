"""The learner, its one update, and the feeds that give it batches."""
