"""Looks at what a real iteration feeds to its updates."""

from steadyrl.nets.columns import fetch


def train_once(trainer):
    """The default policy's learner after one more iteration, and each stack of batches that it trained on."""
    learner = trainer._session.run.learners["default"]
    batches, run_updates = [], learner._run_updates
    learner._run_updates = lambda *it: batches.append(fetch(it[1])) or run_updates(*it)
    trainer.train()
    return learner, batches
