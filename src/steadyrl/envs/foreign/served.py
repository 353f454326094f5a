"""All of a worker's envs in one other process, a batch a message."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from steadyrl.core.envs import METRICS, SUCCESS, Agent, EnvError
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.spaces import SpaceSettings
from steadyrl.core.tree import Tree
from steadyrl.envs.batch import BatchEnvs
from steadyrl.envs.env_list import AGENT
from steadyrl.envs.foreign.launch import Launch
from steadyrl.envs.foreign.link import Link, LinkLost
from steadyrl.envs.foreign.serve import ProtocolError, frame
from steadyrl.envs.old_gym import space_from


class ServedEnvs(BatchEnvs):
    def __init__(
        self, launch: Launch, numbers: range, seeds: Sequence[int], spaces: SpaceSettings, close_timeout: float
    ) -> None:
        super().__init__(len(numbers), spaces)
        request = {
            "call": "make",
            "numbers": np.array(numbers),
            "seeds": np.array(seeds),
            "config": dict(launch.config),
        }
        try:
            frame(request)
        except ProtocolError as error:
            raise SettingError("env_config", f"cannot be sent to the simulator: {error}. Use plain data.") from None
        self._close_timeout = close_timeout
        self._first, self._link = numbers.start, Link(launch)
        try:
            self._ask("its constructor", request, np.arange(len(numbers)), self._meet)
        except BaseException:
            self._link.close()
            raise

    def reset(self, which: Sequence[int], seeds: Sequence[int]) -> None:
        if len(rows := np.array(which, np.int64)):
            self._ask("reset", {"call": "reset", "envs": rows, "seeds": np.array(seeds, np.int64)}, rows, self._began)

    def step(self, which: Sequence[int], actions: Mapping[Agent, Tree]) -> None:
        if len(rows := np.array(which, np.int64)):
            own = self.time_steps[AGENT].spaces.action.nest({key: it[rows] for key, it in actions[AGENT].items()})
            self._ask("step", {"call": "step", "envs": rows, "actions": own}, rows, self._stepped)

    def can_replay(self, env: int) -> bool:
        return self._replayable

    def close(self) -> None:
        self._link.close(self._close_timeout)

    def _ask(self, doing: str, request: dict[str, Any], rows: np.ndarray, read: Callable[..., None]) -> None:
        number = self._first + rows.item(0)
        try:
            reply = self._link.ask(request)
            if "error" in reply:
                raise EnvError(self._first + int(reply.get("env", rows[0])), doing, str(reply["error"]).rstrip())
            read(rows, reply)
        except InputError:
            raise
        except LinkLost as loss:
            raise EnvError(number, doing, str(loss)) from None
        except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise EnvError(number, doing, f"Its reply does not follow the protocol: {problem}.") from None

    def _meet(self, rows: np.ndarray, reply: dict[str, Any]) -> None:
        self._spaces = space_from(reply["observation_space"]), space_from(reply["action_space"])
        self._replayable = bool(reply.get("replayable", True))

    def _began(self, rows: np.ndarray, reply: dict[str, Any]) -> None:
        if not self.time_steps:
            self._add_agent(*self._spaces, has_masks="masks" in reply)
        self._begin(rows)
        self._show(rows, reply["observations"], reply.get("masks"))

    def _stepped(self, rows: np.ndarray, reply: dict[str, Any]) -> None:
        ended = self._score(rows, reply["rewards"], reply["terminated"], reply["truncated"])
        self._show(rows, reply["observations"], reply.get("masks"))
        for row in ended.tolist():
            metrics, success = (reply[key][row] if key in reply else None for key in ("metrics", "successes"))
            success = metrics.get(SUCCESS) if success is None and isinstance(metrics, Mapping) else success
            self.time_steps[AGENT].info[rows[row]] = {METRICS: metrics} | (
                {} if success is None else {SUCCESS: success}
            )
