"""Each way of storing the same episodes gives the same transitions, or a refusal that names the setting."""

import json
from dataclasses import replace

import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from support import PROJECT
from support.commands import call
from support.logs import LENGTHS, columns, log, saved, stored, transitions, true_transitions

from steadyrl.core.errors import InputError
from steadyrl.core.spaces import Spaces
from steadyrl.data import columns as column_module
from steadyrl.data import formats

PUBLIC = PROJECT.parent / "shared" / "datasets"
PLANE = spaces.Box(-9, 9, (2,))
ENDS = ("terminated", "truncated")


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch, tmp_path):
    """So that every episode crosses a chunk's border."""
    monkeypatch.setenv("STEADYRL_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(formats, "CHUNK_BYTES", 150)
    monkeypatch.setattr(formats, "_ROWS_AT_ONCE", 4)
    monkeypatch.setattr(column_module, "CHUNK_BYTES", 300)


def as_rows(arrays):
    return [dict(zip(arrays, row)) for row in zip(*(it.tolist() for it in arrays.values()))]


def csv_text(arrays, mark=","):
    flat = {"obs_0": arrays["obs"][:, 0], "obs_1": arrays["obs"][:, 1]} | arrays
    del flat["obs"]
    return "\n".join([mark.join(flat), *(mark.join(map(str, row.values())) for row in as_rows(flat))]) + "\n"


def written(folder, text, name="log.csv"):
    (folder / name).write_text(text, "utf-8")
    return folder / name


@pytest.mark.parametrize(
    "marks",
    [
        "next_obs terminated truncated",
        "terminated truncated",
        "done truncated",
        "done terminated",
        "next_obs done",  # time limits stored as terminations
        "done",
        "next_obs terminated",  # the limit shows only as a jump
        "episode terminated",
        "episode",  # no flags at all
        "episode_starts",
        "t",
        "next_obs episode t done",
    ],
)
def test_ends_are_found_however_they_are_marked(marks, tmp_path):
    data = stored(saved(tmp_path, columns(marks)))
    assert transitions(data) == true_transitions(final="next_obs" in marks)
    assert data.dataset.lengths.tolist() == list(LENGTHS) and not data.dataset.remarks.unsettled
    assert data.dataset.returns.tolist() == np.bincount(log()["episode"], log()["rewards"]).tolist()


def test_a_limit_that_was_inferred_is_told_and_can_be_overruled(tmp_path):
    path = saved(tmp_path, columns("next_obs done"))
    assert "4 episodes are flagged as ended at step 6" in stored(path).notes[0]
    assert stored(path, time_limit=None).dataset.terminated.all()
    assert not stored(path, ends="truncated").dataset.terminated.any()


def test_what_the_data_cannot_show_is_left_to_a_setting(tmp_path):
    path = saved(tmp_path, columns("episode", (5, 3, 2)))
    assert list(stored(path).dataset.remarks.unsettled) == ["data.ends"]
    settled = stored(path, ends="terminated")
    assert transitions(settled) == true_transitions(lengths=(5, 3, 2)) and not settled.dataset.remarks.unsettled
    path = saved(tmp_path, columns("", (6, 6, 6)))
    assert "data.columns.episode" in stored(path).dataset.remarks.unsettled
    assert transitions(stored(path, time_limit=6)) == true_transitions(final=False, lengths=(6, 6, 6))
    assert transitions(stored(saved(tmp_path, columns("terminated")), time_limit=6)) == true_transitions(final=False)


@pytest.mark.parametrize("marks", ["episode t done", "next_obs terminated truncated"])
def test_shuffled_rows_give_the_same_transitions(marks, tmp_path):
    order = np.random.default_rng(0).permutation(sum(LENGTHS))
    data = stored(saved(tmp_path, {name: it[order] for name, it in columns(marks).items()}))
    assert transitions(data) == true_transitions(final="next_obs" in marks)


def test_episodes_of_several_envs_may_be_interleaved_and_run_across_files(tmp_path):
    order = np.argsort(log()["t"], kind="stable")
    for number, rows in enumerate(np.array_split(order, 11)):  # 10 comes after 9
        saved(tmp_path, {name: it[rows] for name, it in columns("episode done").items()}, f"part-{number}.npz")
    with pytest.raises(InputError, match=r"data\.episode_ids is needed"):
        stored(tmp_path)
    assert transitions(stored(tmp_path, episode_ids="global")) == true_transitions(final=False)


@pytest.mark.parametrize(("marks", "settings"), [("episode t", {}), ("episode", {"episode_ids": "per_file"})])
def test_each_file_may_count_its_own_episodes(marks, settings, tmp_path):
    arrays = columns(marks)
    for number, rows in enumerate((arrays["episode"] < 4, arrays["episode"] >= 4)):
        saved(tmp_path, {k: it[rows] % 4 if k == "episode" else it[rows] for k, it in arrays.items()}, f"{number}.npz")
    assert transitions(stored(tmp_path, **settings)) == true_transitions(final=False)


def test_a_lost_row_makes_no_false_transition(tmp_path):
    arrays = {name: np.delete(it, 2, 0) for name, it in columns("episode t done").items()}
    expected = [it for it in true_transitions(final=False) if it[0] not in ([0, 1], [0, 2])]
    assert transitions(stored(saved(tmp_path, arrays))) == expected


@pytest.mark.parametrize("interval", [0.02, 60])
def test_a_lost_row_shows_in_regular_times(interval, tmp_path):
    arrays = columns("episode done") | {"t": interval * (log()["t"] + 0.02 * log()["actions"])}
    expected = [it for it in true_transitions(final=False) if it[0] not in ([0, 1], [0, 2])]
    assert transitions(stored(saved(tmp_path, {name: np.delete(it, 2, 0) for name, it in arrays.items()}))) == expected
    irregular = columns("episode done") | {"t": log()["t"] ** 3 / 10}
    assert transitions(stored(saved(tmp_path, irregular))) == true_transitions(final=False)


def test_rows_out_of_order_need_ids(tmp_path):
    for order, cause in ((slice(None, None, -1), "run backwards"), (log()["t"].argsort(), "repeats the step")):
        with pytest.raises(InputError, match=rf"data\.columns\.episode is needed.*{cause}"):
            stored(saved(tmp_path, {name: it[order] for name, it in columns("t done").items()}))


def test_rewards_that_are_a_row_late_are_not_learned_from(tmp_path):
    arrays = columns("done") | {"actions": np.where(log()["done"], np.nan, 1)}
    assert (
        "row before" in stored(saved(tmp_path, arrays), missing="drop").dataset.remarks.unsettled["data.columns.reward"]
    )


def test_files_may_have_their_columns_in_different_orders(tmp_path):
    lines = csv_text(columns("done")).splitlines()
    written(tmp_path, "\n".join(lines[:10]), "1.csv")
    written(tmp_path, "\n".join(",".join(it.split(",")[::-1]) for it in [lines[0], *lines[10:]]), "2.csv")
    assert transitions(stored(tmp_path, columns={"obs": "obs_*"})) == true_transitions(final=False)
    written(tmp_path, "", "0.csv.gz")
    with pytest.raises(InputError, match=r"0\.csv\.gz, which is compressed"):
        stored(tmp_path)


def test_a_list_keeps_its_commas_among_semicolons(tmp_path):
    lines = ["[{episode},{t}];{actions};{rewards};{done}".format(**it).replace(".", ",") for it in as_rows(log())]
    path = written(tmp_path, "\n".join(["obs;action;reward;done", *lines]))
    assert transitions(stored(path)) == true_transitions(final=False)


def test_a_json_line_may_leave_out_false_flags(tmp_path):
    rows = [{key: it for key, it in row.items() if it is not False} for row in as_rows(columns(" ".join(ENDS)))]
    path = written(tmp_path, "\n".join(map(json.dumps, rows)), "log.jsonl")
    assert transitions(stored(path)) == true_transitions(final=False)


def test_a_next_observation_from_after_the_reset_is_not_used(tmp_path):
    arrays = columns("terminated truncated") | {"next_obs": np.roll(log()["obs"], -1, 0)}
    assert transitions(stored(saved(tmp_path, arrays))) == true_transitions(final=False)


def test_a_last_row_may_hold_only_the_final_observation(tmp_path):
    lines = ["episode,obs,action,reward,done"]
    for row in as_rows(log()):
        lines.append('{episode},"{obs}",{actions},{rewards},{done}'.format(**row))
        lines += ['{episode},"{next_obs}",,,'.format(**row)] * row["done"]
    assert transitions(stored(written(tmp_path, "\n".join(lines)))) == true_transitions()


def test_a_file_for_each_episode_may_have_one_more_observation(tmp_path):
    for number in range(len(LENGTHS)):
        own = {name: it[log()["episode"] == number] for name, it in columns("next_obs terminated").items()}
        own["obs"] = np.concatenate([own["obs"], own.pop("next_obs")[-1:]])
        saved(tmp_path, own, f"{number}.npz")
    assert transitions(stored(tmp_path)) == true_transitions()


@pytest.mark.parametrize(("name", "lost"), [("rewards", [[0, 2]]), ("obs", [[0, 1], [0, 2]])])
def test_missing_values_are_refused_or_dropped(name, lost, tmp_path):
    arrays = columns("done")
    arrays[name][2] = np.nan
    with pytest.raises(InputError, match=rf"data\.missing is refuse.* {name} in row 3 of"):
        stored(path := saved(tmp_path, arrays))
    assert transitions(stored(path, missing="drop")) == [
        it for it in true_transitions(final=False) if it[0] not in lost
    ]


def test_d4rl_parquet_and_json_agree(tmp_path):
    own = columns("next_obs episode done")
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        names = {"obs": "observations", "next_obs": "next_observations", "terminated": "terminals"}
        for name, array in columns("next_obs terminated").items():
            file[names.get(name, name)] = array[:, None] if name == "rewards" else array
        file["timeouts"], file["metadata/algorithm"] = log()["truncated"], "SAC"
    pq.write_table(pa.Table.from_pylist(as_rows(own)), tmp_path / "log.parquet", row_group_size=7)
    written(tmp_path, "\n".join(map(json.dumps, as_rows(own))), "steps.jsonl")
    batches = [
        {"type": "SampleBatch"} | {k: it[at : at + 8].tolist() for k, it in own.items()} for at in (0, 8, 16, 24)
    ]
    written(tmp_path, "\n".join(map(json.dumps, batches)), "batches.json")
    for name in ("log.hdf5", "log.parquet", "steps.jsonl", "batches.json"):
        assert transitions(stored(tmp_path / name)) == true_transitions(), name


@pytest.mark.filterwarnings("ignore")
def test_minari_brings_its_spaces_and_is_found_by_its_id(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = []
    for number in range(len(LENGTHS)):
        own = {name: it[log()["episode"] == number] for name, it in log().items()}
        seen = {"at": {"xy": np.concatenate([own["obs"], own["next_obs"][-1:]])}}
        episodes.append(EpisodeBuffer(None, None, None, seen, *(own[k] for k in ("actions", "rewards", *ENDS))))
    seen, actions = spaces.Dict(at=spaces.Dict(xy=PLANE)), spaces.Discrete(5)
    minari.create_dataset_from_buffers("ours/log-v0", episodes, observation_space=seen, action_space=actions)
    for path in ("ours/log-v0", tmp_path / "ours/log-v0"):
        assert transitions(data := stored(path)) == true_transitions() and data.spaces == Spaces.of(seen, actions)
    alike = [replace(episodes[1], infos={"action_mask": np.ones((4, 5), np.int8)})] * 2
    minari.create_dataset_from_buffers("ours/alike-v0", alike, observation_space=seen, action_space=actions)
    assert stored("ours/alike-v0").dataset.terminated.all() and stored("ours/alike-v0").spaces.masked
    with pytest.raises(InputError, match="minari download ours/other-v0"):
        stored("ours/other-v0")
    metadata = json.loads((file := tmp_path / "ours/log-v0/data/metadata.json").read_text())
    file.write_text(json.dumps({key: it for key, it in metadata.items() if key != "action_space"}))
    with pytest.raises(InputError, match="would run whatever code"):
        stored("ours/log-v0")


@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n").upper(),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "Plant 7,,,,\n\n" + text.replace(",", ", ") + ",,,,\n\n",
        lambda text: text.replace(",", "\t"),
    ],
)
def test_a_csv_file_as_people_save_it(as_saved, tmp_path):
    path = written(tmp_path, as_saved(csv_text(columns("done"))))
    assert transitions(stored(path)) == true_transitions(final=False)


def test_a_mapping_names_a_tables_columns(tmp_path):
    own = log()
    times = np.datetime64("2025-01-01T08:00") + own["t"] * 5
    table = {"batch": [f"B{it}" for it in own["episode"]], "at": times, "x": own["obs"][:, 0], "y1": own["obs"][:, 1]}
    lines = [",".join(map(str, row)) for row in zip(*table.values(), own["actions"], own["rewards"])]
    path = written(
        tmp_path, "\n".join(["batch,at,x,y1,valve,gain", *sorted(lines, key=lambda it: it[3:], reverse=True)])
    )
    with pytest.raises(InputError, match=r"data\.columns\.obs is needed.*Choose from: batch, at, x, y1"):
        stored(path)
    mapping = {"obs": ["x", "y*"], "action": "valve", "reward": "gain", "episode": "batch", "step": "at"}
    found = transitions(stored(path, columns=mapping, ends="terminated"))
    assert found == true_transitions(final=False)
    assert list(stored(path, columns=mapping | {"obs": {"y": "y1", "x": "x"}}).spaces.observation.parts) == ["x", "y"]
    with pytest.raises(InputError, match=r"data\.columns\.reward names 'gian'.*Did you mean gain"):
        stored(path, columns=mapping | {"reward": "gian"})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "obs,action\n1,2\n1 kg,2\n", "The column obs has '1 kg' in row 2 of"),
        ("a.csv", "obs,action\n1,2\n1,2,3\n", r"a\.csv:3 has 3 cells"),
        ("a.csv", "obs,action,action\n1,2,3\n", "two columns named action"),
        ("a.csv", "obs,action,episode,t\n1,2,0,0\n1,2,0,0\n", "does not tell the rows apart"),
        ("a.csv", "obs,action\n", "holds no steps"),
        ("a.json", '{"obs": "BCJNGGhA", "actions": 1}', "The column obs of .* is pickled"),
        ("a.json", '{"obs": [1], "actions": 1}\n{"obs": [1, 2], "actions": 1}', "as many numbers in every row"),
        ("a.json", '{"obs": [1], "actions": 1}\n{"obs', r"a\.json:2 is no JSON object"),
        ("a.json", '{"obs": [1, "high"], "actions": 1}', r"The column obs has '\[1, high\]' in row 1"),
        ("a.csv", "obs,action,reward\n1,2,1e300\n", "values are missing"),
        ("a.json", f'{{"obs": [1], "actions": {10**400}}}', "too large a number"),
        ("a.pkl", "", "is pickled"),
        ("a.xlsx", "", "no known kind"),
        *((f"a.{kind}", "text", "cannot be read") for kind in ("npz", "hdf5", "parquet")),
    ],
)
def test_a_bad_file_is_refused(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        stored(written(tmp_path, text, name))


def test_a_pickled_array_is_refused_only_if_it_is_needed(tmp_path):
    objects = np.array([{}] * sum(LENGTHS))
    assert stored(saved(tmp_path, columns("done") | {"infos": objects}))
    with pytest.raises(InputError, match=r"The array obs of .* is pickled"):
        stored(saved(tmp_path, columns("done") | {"obs": objects}))


def test_actions_in_other_units_need_their_bounds(tmp_path):
    env, unit = Spaces.of(PLANE, spaces.Box(0, 4, (1,))), log()["actions"] - 1.0
    path = saved(tmp_path, columns("next_obs done") | {"actions": unit})
    with pytest.raises(InputError, match=r"data\.action_bounds is needed, since the stored actions lie from -1 to 1"):
        stored(path, env)
    assert [it[1] for it in transitions(stored(path, env, action_bounds=[-1, 1]))] == [[2 * a + 2] for a in unit]
    assert stored(path).spaces.action.to_gymnasium() == spaces.Discrete(3, start=-1)
    assert stored(path, action_bounds=[-5, 5]).spaces.action.to_gymnasium() == spaces.Box(-5, 5, (1,))


def test_the_data_must_fit_the_envs_spaces_and_its_own_masks(tmp_path):
    path = saved(tmp_path, columns("done"))
    with pytest.raises(InputError, match=r"data\.columns\.obs gives obs the shape \[2\], but the env has Box"):
        stored(path, Spaces.of(spaces.Box(0, 1, (3,)), spaces.Discrete(3)))
    with pytest.raises(InputError, match=r"from 0 to 2, which Discrete\(2\) does not hold"):
        stored(path, Spaces.of(PLANE, spaces.Discrete(2)))
    narrow = stored(path, Spaces.of(spaces.Box(0, 5, (2,)), spaces.Discrete(3)))
    assert "obs lies from 0 to 6, but its space is from 0 to 5" in narrow.notes[-1]
    masks = np.ones((sum(LENGTHS), 4), bool)
    assert stored(saved(tmp_path, columns("done") | {"action_mask": masks})).spaces.choices == [4]
    masks[7, log()["actions"][7]] = False
    with pytest.raises(InputError, match="forbids the action taken at step 2 of episode 2"):
        stored(saved(tmp_path, columns("done") | {"action_mask": masks}))


def test_the_cache_goes_by_content_and_mends_itself(tmp_path):
    first = stored(path := saved(tmp_path, columns("done"))).dataset.digest
    assert stored(path.rename(tmp_path / "moved.npz")).dataset.digest == first
    (column,) = (tmp_path / ".cache" / "data").glob("*/0")
    column.unlink()
    assert transitions(stored(tmp_path / "moved.npz")) == true_transitions(final=False)
    assert transitions(stored(saved(tmp_path, columns("next_obs done"), "moved.npz"))) == true_transitions()


def test_check_data_describes_and_checks_against_an_env(tmp_path):
    path = saved(tmp_path, columns("done"))
    text, summary = call("check-data", path).stdout, json.loads(call("check-data", path, "--json").stdout)
    assert "7 episodes (3 terminated, 4 truncated), 30 steps" in text and "obs[1]: 0 to 5" in text
    assert summary["return"]["max"] == 375 and "read as a time limit" in summary["notes"][0]
    assert "7 terminated" in call("check-data", path, "data.time_limit=null").stdout
    refused = call("check-data", path, "env=CartPole-v1")
    assert refused.returncode == 2 and "gives obs the shape [2]" in refused.stderr


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public data sets are not here")
@pytest.mark.parametrize(
    ("path", "episodes", "terminated", "mean"),
    [
        ("stable-baselines/expert_cartpole.npz", 100, 1, 495.27),
        ("rllib/cartpole/large.json", 21, 1, 197.0),
        ("rllib/cartpole/cartpole-v1.jsonl", 3, 3, 34.0),
        ("rllib/pendulum/pendulum-v1_enormous", 82, 0, -142.95),
    ],
)
def test_public_sets_obey_their_envs_equations(path, episodes, terminated, mean, monkeypatch):
    for module in (formats, column_module):
        monkeypatch.setattr(module, "CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr(formats, "_ROWS_AT_ONCE", 4096)
    is_pendulum = "pendulum" in path
    env = gym.make("Pendulum-v1" if is_pendulum else "CartPole-v1").unwrapped
    own = Spaces.of(env.observation_space, env.action_space)
    data = stored(PUBLIC / path, own, action_bounds=[-1, 1] if is_pendulum else None)
    assert (len(data.training), data.dataset.terminated.sum()) == (episodes, terminated)
    assert data.dataset.returns.mean() == pytest.approx(mean, abs=0.01)
    for obs, action, reward, following in transitions(data)[:: data.training.transitions // 100]:
        env.reset()
        env.state = np.array([np.arctan2(obs[1], obs[0]), obs[2]] if is_pendulum else obs)
        seen, paid, *_ = env.step(np.array(action) if is_pendulum else int(action))
        assert paid == pytest.approx(reward, abs=1e-4) and (
            following is None or np.allclose(seen, following, atol=1e-4)
        )
