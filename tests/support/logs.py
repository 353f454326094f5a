"""Stored episodes whose every transition is known, and what steadyrl reads from a file."""

import numpy as np

from steadyrl.data.dataset import open_dataset
from steadyrl.data.settings import DataSettings
from steadyrl.data.stored import StoredData

LIMIT = 6
LENGTHS = (6, 3, 6, 1, 6, 2, 6)  # those of the limit's length are truncated, and the others terminate


def log(lengths=LENGTHS):
    """A step in each row. An observation is [episode, time], and the reward is 10 × episode + time."""
    episode, t = np.array([(number, t) for number, length in enumerate(lengths) for t in range(length)]).T
    last = t == np.take(lengths, episode) - 1
    obs = np.column_stack([episode, t]).astype(np.float32)
    columns = {"obs": obs, "next_obs": obs + np.float32([0, 1]), "actions": (episode + t) % 3}
    columns |= {"rewards": 10.0 * episode + t, "terminated": last & (t < LIMIT - 1), "truncated": t == LIMIT - 1}
    return columns | {"done": last, "episode": episode, "t": t, "episode_starts": t == 0}


def columns(names, lengths=LENGTHS):
    """The observations, actions and rewards, and those that are named."""
    whole = log(lengths)
    return {name: whole[name] for name in ("obs", "actions", "rewards", *names.split())}


def saved(folder, arrays, name="log.npz"):
    np.savez(folder / name, **arrays)
    return folder / name


def stored(path, spaces=None, **settings):
    checked = DataSettings(path=path, **settings)
    return StoredData(open_dataset(checked), checked, spaces)


def transitions(data):
    """(obs, action, reward, next_obs or None after a termination), sorted."""
    places = data.training.places(np.arange(data.training.transitions))
    (obs,), (actions,), own = data.obs.values(), data.env_actions(places).values(), data.dataset.columns
    following = [obs[it].tolist() if own["goes_on"][it] else None for it in places]
    return sorted(zip(obs[places - 1].tolist(), actions.tolist(), own["reward"][places].tolist(), following))


def true_transitions(*, final=True, lengths=LENGTHS):
    """Without `final` observations, nothing shows where a truncated episode's last step led."""
    own = log(lengths)
    steps = zip(*(own[name].tolist() for name in ("obs", "actions", "rewards", "next_obs", "terminated", "truncated")))
    return [(s, a, r, None if ended else after) for s, a, r, after, ended, cut in steps if final or not cut]
