"""What `listen` means for the rest of a config."""

from steadyrl.config.config import Config
from steadyrl.core.errors import SettingError
from steadyrl.data.settings import is_offline


def check_listening(config: Config) -> None:
    """Each agent's episodes arrive separately, so nothing can span the agents of one game."""
    if (top := config._settings).listen is None:
        return
    if is_offline(config.data):
        raise SettingError("listen", "would have no effect, since the run learns from stored episodes alone.")
    of_games = {"self_play": top.self_play, "central_critic": top.central_critic, "scripted": top.scripted}
    for key, value in of_games.items():
        if value:
            raise SettingError(key, "needs an env that steadyrl steps, and cannot be used with listen. Leave it out.")
    if config._players.function:
        raise SettingError("policy_map", "cannot be a function with listen. Map each agent to a policy.")
    of_envs = {"max_episode_steps": top.max_episode_steps, "resources.workers": top.resources.workers}
    for key, number in of_envs.items():
        if number and top.env is None:
            raise SettingError(key, "would have no effect, since the clients run the episodes. Leave it out.")
