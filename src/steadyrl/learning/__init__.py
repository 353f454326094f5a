"""The learner and its one update, alone or shared among several processes."""
