"""The user's own RLlib classes, run here: modules, callbacks, connectors and schedulers. They are RLlib's real ones."""

import functools

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations, PrevActionsPrevRewards
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.examples._old_api_stack.policy.random_policy import RandomPolicy
from ray.rllib.models import MODEL_DEFAULTS, ModelCatalog
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils.metrics import LEARNER_RESULTS
from support import rllib_classes as theirs
from support import rows, same_bits, summary
from torch.optim import lr_scheduler

import steadyrl as rl
from steadyrl import tune
from steadyrl.tune.space import Space

pytest.importorskip("ray", "2.61")  # earlier loggers reduce in other ways
QUICK = {"numerics.compile": False, "numerics.threads": 1, "stop.steps": 40, "seed": 1}


def ppo(spaces="vector", module=None, *, is_new=True, **model_config):
    config = PPOConfig().environment(theirs.Sampled, env_config={"spaces": spaces})
    config.api_stack(enable_rl_module_and_learner=is_new, enable_env_runner_and_connector_v2=is_new)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=2)
    config.training(train_batch_size=40, minibatch_size=8, num_epochs=1, lr=0.01, vf_clip_param=1000)
    if module:
        return config.rl_module(rl_module_spec=RLModuleSpec(module, model_config=model_config))
    return config.rl_module(model_config={"fcnet_hiddens": [4]}) if is_new else config


def converted(config, overrides=None):
    conversion = rl.from_rllib(config)
    assert not conversion.unsupported
    return rl.Config(conversion.config, QUICK | (overrides or {}))


def trained(config, out, **options):
    """The weights before and after."""
    with rl.Trainer(config, out=out, **options) as trainer:
        before = {name: it.clone() for name, it in trainer.weights().items()}
        trainer.run()
        return before, trainer.weights()


def episode(spaces):
    env = theirs.Sampled({"spaces": spaces})
    return env, [env.reset(seed=3)[0], *(env.step(0)[0] for _ in range(4))]


@pytest.mark.parametrize("compiled", [False, True])
def test_an_rl_module_gets_the_envs_own_observations_and_gives_its_own_outputs(tmp_path, compiled):
    config = converted(ppo("mixed", theirs.Mixed, sizes={"width": 3}), {"numerics.compile": compiled})
    before, weights = trained(config, tmp_path)
    assert not any(torch.equal(before[name], it) for name, it in weights.items())
    env, seen = episode("mixed")
    real = RLModuleSpec(theirs.Mixed, env.observation_space, env.action_space, model_config={"sizes": {"width": 3}})
    (real := real.build()).load_state_dict(weights)
    batch = {"obs": {key: torch.tensor(np.stack([it[key] for it in seen])) for key in seen[0]}}
    policy = rl.load_policy(tmp_path)
    means = real.get_inference_action_dist_cls().from_logits(real.forward_inference(batch)["action_dist_inputs"]).loc
    assert np.stack([policy.act(it) for it in seen]) == pytest.approx(means.numpy(), abs=1e-5)
    assert [policy.value(it) for it in seen] == pytest.approx(real.compute_values(batch).tolist(), abs=1e-5)


def test_a_model_v2_gets_what_its_preprocessor_gives(tmp_path):
    ModelCatalog.register_custom_model("masking", theirs.Masking)
    config = ppo("masked", is_new=False).training(model={"custom_model": "masking", "custom_model_config": {"gain": 3}})
    before, weights = trained(converted(config), tmp_path)
    assert not same_bits(before, weights)
    env, seen = episode("masked")
    preprocessor = ModelCatalog.get_preprocessor_for_space(env.observation_space)
    real = theirs.Masking(preprocessor.observation_space, env.action_space, 3, MODEL_DEFAULTS, "real", gain=3)
    real.load_state_dict(weights)
    logits, _ = real({"obs": torch.tensor(np.stack([preprocessor.transform(it) for it in seen]))})
    policy = rl.load_policy(tmp_path)
    assert [policy.act(it) for it in seen] == logits.argmax(-1).tolist()
    assert [policy.value(it) for it in seen] == pytest.approx(real.value_function().tolist(), abs=1e-5)


def test_a_model_v2_gets_ataris_frames_as_channels():
    pytest.importorskip("ale_py")
    config = ppo(is_new=False).environment("ALE/Pong-v5").training(model={"custom_model": theirs.ForAtari})
    config.env_config = {}
    assert rl.from_rllib(config).config["model"]["custom"] is theirs.ForAtari


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    """A recurrent module with callbacks. Collections end within episodes."""
    config = ppo(module=theirs.Recurrent, max_seq_len=4).training(train_batch_size=24).callbacks(theirs.Counting)
    run = tmp_path_factory.mktemp("recurrent")
    return config, run, trained(converted(config, {"stop.steps": 72}), run)[1]


def test_a_recurrent_module_acts_and_learns_as_it_does_on_whole_episodes(recurrent):
    _, run, weights = recurrent
    env, seen = episode("vector")
    (real := RLModuleSpec(theirs.Recurrent, env.observation_space, env.action_space).build()).load_state_dict(weights)
    batch = {"obs": torch.tensor(np.stack(seen))[None], "state_in": {"h": torch.full((1, 4), 0.5)}}
    outputs = real.forward_train(batch)
    values = real.compute_values(batch, outputs["embeddings"])[0]
    policy = rl.load_policy(run)
    found = [(policy.value(it), policy.act(it)) for it in seen]
    assert [value for value, _ in found] == pytest.approx(values.tolist(), abs=1e-5)
    assert [action for _, action in found] == outputs["action_dist_inputs"][0].argmax(-1).tolist()

    # One sequence of the learner's: the first turn of that episode, and then its first three again.
    model = policy._actor.algorithm.model
    memory = {"recurrent": torch.zeros(4, 5), "continues": torch.tensor([False, False, True, True])}
    unrolled = model({"obs": batch["obs"][0, [0, 0, 1, 2]]}, memory, with_value=True)["value"]
    assert unrolled.tolist() == pytest.approx(values[[0, 0, 1, 2]].tolist(), abs=1e-6)
    ours, own = (
        torch.autograd.grad(it, of.gru.weight_hh_l0)[0] for it, of in ((unrolled[3], model.network), (values[2], real))
    )
    assert torch.allclose(ours, own, atol=1e-6)


def test_callbacks_log_and_add_to_the_result(recurrent):
    reports = [row["custom"] for row in rows(recurrent[1])]
    assert [it["episodes"] for it in reports] == [4, 8, 14]  # each of two envs has had 12, 24 and 36 steps
    assert [it["episodes_each"] for it in reports] == [4, 4, 14 / 3]
    assert [it["sum_of_returns"] for it in reports] == pytest.approx([15.99, 30.99, 45.99])
    assert {(it["time.total"], it["last_runner"]) for it in reports} == {(15, 2)}


def test_workers_and_a_resume_change_nothing(recurrent, tmp_path):
    config, whole, weights = recurrent
    trained(converted(config, {"stop.steps": 48}), tmp_path, workers=1)
    with rl.Trainer(converted(config, {"stop.steps": 72}), out=tmp_path, resume=True) as trainer:
        assert trainer.run()["exact"]
        assert same_bits(trainer.weights(), weights)
    assert [row["custom"] for row in rows(tmp_path)] == [row["custom"] for row in rows(whole)]


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (theirs.ReadsActions, "depend on the batch's actions"),
        (theirs.PeeksAtRewards, "actions or rewards"),
        (theirs.Annealing, "on t,"),
        (theirs.OverridesForwardTrain, "Rename it _forward_train"),
        (theirs.HasTemperedPart, "draws from Tempered"),
        (theirs.HasOwnLoss, "compute_self_supervised_loss"),
        (theirs.ReadsRewards, "KeyError: 'rewards'"),
    ],
)
def test_a_module_that_cannot_be_honoured_is_unsupported(module, cause):
    (entry,) = rl.from_rllib(ppo(module=module)).unsupported
    assert entry.key.endswith("module_class")
    assert cause in entry.detail


@pytest.mark.parametrize(("model", "cause"), [(theirs.PeeksAtActions, "batch's actions"), (theirs.Masking, "one-hot")])
def test_a_model_v2_that_would_get_other_inputs_is_unsupported(model, cause):
    config = ppo("masked", is_new=False).training(model={"custom_model": model, "custom_model_config": {"gain": 3}})
    unsupported = rl.from_rllib(config.experimental(_disable_preprocessor_api=True)).unsupported
    assert any(cause in entry.detail for entry in unsupported)


def test_a_model_config_that_a_run_cannot_store_as_it_is_is_reported():
    assert "tuples become lists" in str(rl.from_rllib(ppo(module=theirs.Recurrent, sizes=(1, 2))))
    unsupported = rl.from_rllib(ppo(module=theirs.Recurrent, sizes=[{1: 2}])).unsupported
    assert any("its model_config" in entry.detail and "only text keys" in entry.detail for entry in unsupported)


def test_an_algorithm_that_cannot_run_a_module_says_so():
    config = {"env": "CartPole-v1", "algorithm": {"name": "pqn"}, "model": {"custom": theirs.Recurrent}}
    with pytest.raises(rl.InputError, match=r"RLlib's RLModule, which runs only as the model\.custom of PPO"):
        rl.Trainer(config)


def test_a_sample_is_whole_episodes_and_a_logged_video_is_saved(tmp_path):
    trained(converted(ppo().env_runners(num_envs_per_env_runner=1).callbacks(theirs.Filming)), tmp_path)
    assert rows(tmp_path)[-1]["custom"] == {"sampled": 8}
    (video,) = tmp_path.glob("videos/step-*-film-1.mp4")
    frames = pytest.importorskip("imageio_ffmpeg").read_frames(str(video))
    next(frames)
    assert [np.frombuffer(it, np.uint8).mean() for it in frames] == pytest.approx([40, 80, 120, 160, 200], abs=3)


@pytest.mark.filterwarnings("ignore:Env 0 keeps")
@pytest.mark.parametrize("reads_samples", [False, True])
def test_a_resume_within_a_sample_is_exact_unless_the_callback_needs_its_episodes(tmp_path, reads_samples):
    def count(*, metrics_logger, **kwargs):
        metrics_logger.log_value("calls", 1, reduce="lifetime_sum")

    def read(*, samples, **kwargs):
        assert samples

    config = ppo().env_runners(num_envs_per_env_runner=1).training(train_batch_size=16)
    config.callbacks(on_sample_end=read if reads_samples else count)
    for steps in (16, 48):
        trained(converted(config, {"stop.steps": steps}), tmp_path, resume=True)
    assert summary(tmp_path)["exact"] != reads_samples
    assert reads_samples or [row["custom"].get("calls") for row in rows(tmp_path)] == [None, 1, 2]


def test_the_old_stacks_callbacks_give_custom_metrics_and_can_stop_the_run(tmp_path):
    config = ppo(is_new=False).training(model={"fcnet_hiddens": [4]}).callbacks(theirs.OldCounting)
    trained(converted(config, {"stop.steps": 400}), tmp_path)
    (row,) = rows(tmp_path)
    assert row["custom"] == {"paid": 22.5, "paid_mean": 22.5, "paid_min": 15, "paid_max": 30, "range": 15}


def test_the_old_stacks_custom_metrics_are_over_a_window_that_outlasts_reports_and_resumes(tmp_path):
    class Numbering(RLlibCallback):
        count = 0

        def on_episode_end(self, *, episode, **kwargs):
            self.count += 1
            episode.custom_metrics |= {"number": self.count, "pair": [0, self.count], "lost": np.nan}

    config = ppo(is_new=False).training(model={"fcnet_hiddens": [4]}).callbacks(Numbering)
    config.env_runners(num_envs_per_env_runner=1).reporting(metrics_num_episodes_for_smoothing=10)
    for steps in (40, 80):
        trained(converted(config, {"stop.steps": steps}), tmp_path, resume=True)
    custom = rows(tmp_path)[-1]["custom"]  # of the episodes 7 to 16
    assert [custom[name] for name in ("number_min", "number_mean", "pair_mean", "pair_max")] == [7, 11.5, 5.75, 16]
    assert "lost_mean" not in custom


def test_callbacks_read_the_config_as_attributes_and_log_under_numbers(tmp_path):
    def end(*, episode, metrics_logger, **kwargs):
        metrics_logger.log_value(("agent", 0), episode.get_return(), window=3)

    def report(*, algorithm, result, **kwargs):
        config = algorithm.config
        result["read"] = config.lambda_ + config.model_config["fcnet_hiddens"][0] + result["env_runners"]["agent"]["0"]
        result["evaluated"] = result["evaluation"]["env_runners"]["agent.0"]

    config = ppo().callbacks(on_episode_end=end, on_train_result=report).training(lambda_=0.5)
    trained(converted(config.evaluation(evaluation_interval=1, evaluation_duration=1)), tmp_path)
    assert rows(tmp_path)[-1]["custom"] == {"agent.0": 15, "read": 19.5, "evaluated": 15}


def _loss_in(result):
    return result.get(LEARNER_RESULTS, {}).get("loss", 0)


def test_what_a_callback_would_silently_miss_is_unsupported_even_in_its_helpers():
    class Quiet(RLlibCallback):
        def on_train_result(self, *, result, **kwargs):
            result["episodes_this_iter"] = self._total(result) + result["env_runners"]["agent_steps"]

        def on_episode_step(self, *, episode, metrics_logger, **kwargs):
            metrics_logger.log_value("agent_steps", self._shape(episode))

        def _total(self, result):
            return _loss_in(result) + result["env_runners"].get("num_episodes", 0)

        @staticmethod
        def _shape(episode):
            episode.set_rewards(new_data=0, at_indices=-1)

    (entry,) = rl.from_rllib(ppo().callbacks(Quiet)).unsupported
    assert all(name in entry.detail for name in ("learners", "num_episodes", "episode.set_rewards"))
    assert not any(own in entry.detail for own in ("agent_steps", "episodes_this_iter"))


def test_callbacks_may_be_functions_and_hear_of_evaluations(tmp_path):
    def end(*, episode, env_runner, metrics_logger, **kwargs):
        metrics_logger.log_value("held_out", float(env_runner.config.in_evaluation))

    def evaluated(*, evaluation_metrics, **kwargs):
        evaluation_metrics["twice"] = 2 * evaluation_metrics["env_runners"]["episode_return_mean"]

    config = ppo().callbacks(on_episode_end=end, on_evaluate_end=evaluated)
    trained(converted(config.evaluation(evaluation_interval=1, evaluation_duration=2)), tmp_path)
    (row,) = rows(tmp_path)
    assert (row["custom"], row["evaluation"]["custom"]) == ({"held_out": 0}, {"held_out": 1, "twice": 30})


def test_each_trial_of_a_search_gives_its_callbacks_its_own_config():
    config = ppo().training(gamma=tune.grid_search([0.5, 0.9])).callbacks(theirs.Counting)
    space = Space({key: it for key, it in rl.from_rllib(config).config.items() if key != "tune"}, 0)
    trial, _ = space.resolve(1, space.grid_draws(1), {})
    assert trial["algorithm"]["gamma"] == trial["callbacks"][0].source.config["gamma"] == 0.9


def test_a_callback_that_needs_what_is_not_here_is_unsupported():
    class Curriculum(RLlibCallback):
        def on_train_result(self, *, algorithm, result, **kwargs):
            algorithm.env_runner_group.foreach_env_runner(print(result["learners"]))

        def on_episode_step(self, *, episode, rl_module, **kwargs):
            episode.set_rewards(new_data=rl_module.compute_values({}), at_indices=-1)

        def on_evaluate_start(self, **kwargs):
            pass

    conversion = rl.from_rllib(ppo().callbacks(Curriculum))
    (entry,) = conversion.unsupported
    named = (
        "algorithm.env_runner_group",
        "learners",
        "episode.set_rewards",
        "rl_module.compute_values",
        "evaluate_start",
    )
    assert all(name in entry.detail for name in named)
    assert "callbacks" not in conversion.config


def test_the_report_says_that_rllib_averages_fewer_episodes():
    runner, returns = SingleAgentEnvRunner(config=PPOConfig().environment("CartPole-v1").debugging(seed=1)), []
    for _ in range(2):
        returns.append(np.mean([it.get_return() for it in runner.sample(num_episodes=2)]))
        assert runner.get_metrics()["episode_return_mean"].peek() == returns[-1] != sum(returns[:-1])
    assert "only those of the latest iteration" in " ".join(rl.from_rllib(ppo(), stop={"episode_return_mean": 1}).notes)


def test_a_module_that_gives_actions_is_a_script_with_a_memory_for_each_episode(tmp_path):
    def count(*, episode, metrics_logger, **kwargs):
        metrics_logger.log_value("told", episode.agent_episodes["teller"].get_return(), window=100)

    specs = {"guesser": RLModuleSpec(), "teller": RLModuleSpec(theirs.Cycling, model_config={"by": 1})}
    config = ppo().environment(theirs.Guessing).rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    config.multi_agent(policies=set(specs), policy_mapping_fn=lambda agent, *_: agent, policies_to_train=["guesser"])
    config.training(train_batch_size=24).callbacks(on_episode_end=count)
    for run, limits in {"whole": [72], "resumed": [24, 72]}.items():  # the env checks that the teller counts on
        for steps in limits:
            trained(converted(config, {"stop.steps": steps, "episode_window": 6}), tmp_path / run, resume=True)
    whole, resumed = (rows(tmp_path / run)[-1] for run in ("whole", "resumed"))
    assert whole["scripted"] == resumed["scripted"]
    assert whole["scripted"]["teller"]["return_std"] > 0
    assert whole["custom"]["told"] == pytest.approx(whole["scripted"]["teller"]["return_mean"])


def test_connectors_run_before_a_module_of_the_users(tmp_path):
    def connectors(env, spaces, device):
        return [PrevActionsPrevRewards(n_prev_rewards=1, n_prev_actions=1), FlattenObservations()]

    class Flat(theirs.Recurrent):
        def setup(self):
            super().setup()
            self.gru = torch.nn.GRU(self.observation_space.shape[0], 4, batch_first=True)

    _, weights = trained(converted(ppo(module=Flat).env_runners(env_to_module_connector=connectors)), tmp_path)
    assert weights["gru.weight_ih_l0"].shape[1] == 3 + 3 + 1


def test_schedulers_give_each_iteration_its_rate(tmp_path):
    constant = functools.partial(lr_scheduler.ConstantLR, factor=0.5, total_iters=2)
    config = ppo().experimental(
        _torch_lr_scheduler_classes=[constant, functools.partial(lr_scheduler.StepLR, step_size=3)]
    )
    trained(converted(config, {"stop.steps": 200}), tmp_path)
    assert [row["policies"]["default"]["lr"] for row in rows(tmp_path)] == pytest.approx([5e-3, 5e-3, 0.01, 1e-3, 1e-3])
    (entry,) = rl.from_rllib(
        config.experimental(_torch_lr_scheduler_classes=[lr_scheduler.ReduceLROnPlateau])
    ).unsupported
    assert "metrics" in entry.detail


def test_a_cloned_policy_is_evaluated_beside_other_players(tmp_path):
    times = np.tile(np.arange(5, dtype=np.float32), 4)[:, None]
    columns = {"obs": times, "next_obs": times + 1, "action": np.full(20, 2), "reward": np.ones(20)}
    np.savez(tmp_path / "twos.npz", terminated=times[:, 0] == 4, **columns)
    players = {"main": PolicySpec(), "dice": PolicySpec(policy_class=RandomPolicy)}
    evaluation = {"env": theirs.Guessing, "env_config": {"is_strict": False}, "explore": False, "policies": players}
    evaluation["policy_mapping_fn"] = lambda agent, *_: "main" if agent == "guesser" else "dice"
    config = BCConfig().offline_data(input_=str(tmp_path / "twos.npz"), dataset_num_iters_per_learner=20)
    config.multi_agent(policies={"main"}).training(lr=0.05, train_batch_size_per_learner=8)
    config.rl_module(model_config={"fcnet_hiddens": [4]})
    trained(converted(config.evaluation(evaluation_interval=1, evaluation_config=evaluation)), tmp_path / "run")
    scores = rows(tmp_path / "run")[-1]["evaluation"]
    assert scores["policies"]["main"]["return_mean"] == 5
    assert scores["scripted"]["random"]["return_std"] > 0
