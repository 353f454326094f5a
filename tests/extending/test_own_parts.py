"""The user's own modules, distributions, losses, optimisers and algorithms."""

import runpy

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import PROJECT, events, off_policy, outcome, parts, rows, same_bits, small, train
from support.envs import Walk
from support.probes import Peak
from torch import nn

import steadyrl as rl
from steadyrl.runs.folder import RunFolder


def with_model(config, /, **model):
    return config | {"model": model}


CONFIGS = {
    "ppo, batch norm and dropout": small(Walk, model={"encoder": parts.Noisy, "config": {"width": 4}}),
    "the same, compiled": small(Walk, model={"encoder": parts.Noisy}, numerics={"compile": True}),
    "dqn, batch norm and dropout": off_policy("dqn", Walk, model={"encoder": parts.Noisy}),
    "sac, batch norm and dropout": off_policy("sac", Peak, model={"encoder": parts.Noisy}),
    "whole ppo model": with_model(small(Walk, numerics={"compile": True}), custom=parts.Whole),
    "three networks": with_model(small(Peak), custom=parts.ThreeNetworks),
    "whole sac model": with_model(off_policy("sac", Peak), custom=parts.SoftParts),
    "whole dqn model": with_model(off_policy("dqn", Walk, algorithm={"dueling": False}), custom=parts.plain_q),
    "distribution with noise": small(Peak, model={"distribution": parts.Laplace}, numerics={"compile": True}),
    "torch's distribution": small(Peak, model={"distribution": parts.beta}),
    "torch's optimiser": small(
        Walk, algorithm={"optimizer": "torch.optim:RMSprop", "optimizer_config": {"momentum": 0.5}}
    ),
    "extra loss": small(Walk, algorithm={"extra_loss": parts.shrink}),
    "own algorithm": off_policy(f"{PROJECT}/examples/td3.py:TD3", Peak, numerics={"compile": True}),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_own_parts_keep_the_bits_across_workers_and_a_resume(name, tmp_path):
    config = CONFIGS[name]
    assert train(config, tmp_path / "whole")["policies"]["default"]["updates"] > 0
    train(config | {"stop": {"steps": 128}}, tmp_path / "parts", workers=2)
    rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 256}, workers=0).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert not events(tmp_path / "whole", "eager")
    policy = rl.load_policy(tmp_path / "whole")
    observation = np.ones(policy.observation_space.shape)
    assert np.array_equal(policy.act(observation), policy.act(observation))
    assert np.isfinite(policy.value(observation))


def test_an_algorithm_of_one_s_own_trains_a_memory_or_says_that_it_would_not(tmp_path):
    td3 = runpy.run_path(f"{PROJECT}/examples/td3.py")["TD3"]

    class Forgetful(td3):
        def parameter_groups(self):
            return super().parameter_groups() | {"lr": list(self.critics.parameters())}

    model = {"memory": "gru", "memory_size": 4, "sequence_length": 2, "burn_in": 1}
    with rl.Trainer(off_policy(f"{PROJECT}/examples/td3.py:TD3", Peak, model=model), out=tmp_path / "run") as trainer:
        before = {name: it.clone() for name, it in trainer.weights().items() if "recurrent.from_input" in name}
        trainer.run()
    assert before
    assert not any(torch.equal(it, trainer.weights()[name]) for name, it in before.items())
    with pytest.raises(rl.InputError, match="would never be trained"):
        train(off_policy(Forgetful, Peak, model=model), tmp_path / "refused")


def test_a_whole_models_weights_load_into_the_users_own_class(tmp_path):
    with rl.Trainer(
        with_model(small(Walk, observations={"normalize": False}), custom=parts.Whole), out=tmp_path
    ) as trainer:
        trainer.run()
    own = parts.Whole(2, 2)
    own.load_state_dict(trainer.weights())
    for observation in np.random.default_rng(0).normal(size=(20, 2)):
        assert rl.load_policy(tmp_path).act(observation) == own(torch.tensor(observation).float())["logits"].argmax()


def test_batch_norm_learns_only_in_updates_and_a_hard_sync_copies_it(tmp_path):
    algorithm = {"tau": 1.0, "target_sync_every": 1}
    updates = train(off_policy("dqn", Walk, model={"encoder": parts.Noisy}, algorithm=algorithm), tmp_path)
    tensors = RunFolder.open(tmp_path).checkpoints.latest()[1]["run"]["learners"]["default"]["tensors"]
    layer = "model.body.inputs.network.layers.1"
    assert tensors[f"{layer}.running_mean"].any()
    assert np.array_equal(tensors[f"{layer}.running_mean"], tensors[f"targets.{layer}.running_mean"])
    assert tensors[f"{layer}.num_batches_tracked"] == 2 * updates["policies"]["default"]["updates"]  # double Q


def test_a_model_that_cannot_be_recorded_runs_eagerly_with_a_note(tmp_path):
    class Branching(nn.Identity):
        def forward(self, obs):
            return obs if obs.abs().max().item() < 1e9 else 0 * obs

    train(small(Walk, model={"encoder": Branching}, numerics={"compile": True}), tmp_path)
    assert "test_own_parts.py" in events(tmp_path, "eager")[0]["message"]


def test_an_extra_loss_acts_on_the_weights_and_is_logged(tmp_path):
    sizes = []
    for coef in (0, 10):
        algorithm = {"extra_loss": parts.shrink, "extra_loss_coef": coef, "lr": 0.02, "target_kl": None}
        train(small(Walk, algorithm=algorithm), tmp_path / str(coef))
        sizes.append(rows(tmp_path / str(coef))[-1]["policies"]["default"]["size"])
    assert sizes[1] < 0.6 * sizes[0]


def test_a_policy_loads_without_the_code_that_only_trained_it(tmp_path):
    train(small(Walk, algorithm={"extra_loss": lambda model: parts.shrink(model)}), tmp_path)
    assert rl.load_policy(tmp_path).act([0, 0]) in (0, 1)


def test_the_critic_may_see_what_the_saved_policy_does_not_need(tmp_path):
    class Secret(gym.Env):
        observation_space = gym.spaces.Dict(shown=gym.spaces.Box(-1, 1, (1,)), secret=gym.spaces.Box(-1, 1, (1,)))
        action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.seen = {key: self.np_random.choice([-1.0, 1.0], 1) for key in ("shown", "secret")}
            return self.seen, {}

        def step(self, action):
            return self.seen, self.seen["secret"][0] + (action == (self.seen["shown"][0] > 0)), True, False, {}

    config = small(Secret, model={"actor_keys": ["shown"]}, algorithm={"lr": 0.02}, stop={"steps": 2048})
    train(config, tmp_path)
    policy = rl.load_policy(tmp_path)
    assert [policy.act({"shown": [sign]}) for sign in (-1, 1)] == [0, 1]
    values = [policy.value({"shown": [1], "secret": [sign]}) for sign in (-1, 1)]
    assert values == pytest.approx([0, 2], abs=0.3)


def returning(*shapes):
    class Returning(nn.Linear):
        def __init__(self):
            super().__init__(2, 1)

        def forward(self, obs):
            return tuple(torch.zeros(len(obs), *shape) for shape in shapes)

    return Returning


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"encoder": lambda: nn.Linear(5, 3)}, r"(?s)model.encoder fails on .* \(obs \[7, 2\]\).*cannot be multiplied"),
        ({"encoder": lambda: nn.Unflatten(1, (1, 2))}, r"features of shape \[7, 1, 2\] .* must give a tensor \[7, 2\]"),
        ({"encoder": parts.Noisy, "config": {"widht": 3}}, "(?s)cannot be built.*widht"),
        ({"encoder": nn.Identity()}, "Give its class"),
        ({"custom": returning((3,), ())}, r"logits of shape \[7, 3\] for 7 rows, but must give a tensor \[7, 2\]"),
        ({"custom": returning((2,))}, "gives 1 output, but this task needs logits, value"),
        ({"custom": parts.Whole, "hidden": [4]}, "model.hidden would have no effect"),
        ({"config": {"width": 3}}, "no model.encoder or model.custom"),
        ({"actor_keys": ["position"]}, "not in the observation"),
        ({"distribution": lambda params: None}, "needs sample, log_prob, entropy"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_written(model, message, tmp_path):
    with pytest.raises(rl.InputError, match=message):
        rl.Trainer(with_model(small(Walk), **model), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_policy_folder_loads_alone_with_the_users_file(tmp_path):
    (tmp_path / "own.py").write_text(
        "from torch import nn\n\ndef encoder(input_size):\n    return nn.Linear(input_size, 4)\n"
    )
    train(small(Walk, model={"encoder": f"{tmp_path}/own.py:encoder"}), tmp_path / "run")
    expected = rl.load_policy(tmp_path / "run").value([1, 0])
    (tmp_path / "own.py").unlink()
    (tmp_path / "run/policy").rename(tmp_path / "alone")
    assert rl.load_policy(tmp_path / "alone").value([1, 0]) == expected


def test_a_class_that_cannot_be_imported_is_asked_for_again(tmp_path):
    class Local(parts.Whole):
        pass

    train(with_model(small(Walk), custom=Local), tmp_path)
    with pytest.raises(rl.InputError, match="with model="):
        rl.load_policy(tmp_path)
    assert rl.load_policy(tmp_path, model=Local).act([0, 0]) in (0, 1)
    assert rl.Trainer.resume(tmp_path, {"stop.steps": 320}, model=Local).run()["exact"]


@pytest.mark.parametrize("source", ["first", "weights.pt"])
def test_a_new_run_starts_from_a_run_or_a_state_dict_and_repeats_without_it(source, tmp_path):
    with rl.Trainer(small(Walk), out=tmp_path / "first") as first:
        first.run()
    torch.save(first.weights(), tmp_path / "weights.pt")
    with rl.Trainer(small(Walk, seed=1, initial_weights=tmp_path / source), out=tmp_path / "second") as second:
        assert same_bits(second.weights(), first.weights())
        second.run()
    (tmp_path / source).rename(tmp_path / "gone")
    train(tmp_path / "second/config.yaml", tmp_path / "again")
    assert outcome(tmp_path / "again") == outcome(tmp_path / "second")


def test_weights_can_be_set_and_those_that_do_not_fit_change_nothing(tmp_path):
    with rl.Trainer(small(Walk), out=tmp_path) as trainer:
        halved = {name: tensor / 2 for name, tensor in trainer.weights().items()}
        trainer.load_weights(halved)
        with pytest.raises(rl.InputError, match=r"model.value_head.bias is \[3\] there and \[1\] in the model"):
            trainer.load_weights(
                {name: 0 * it for name, it in halved.items()} | {"model.value_head.bias": torch.ones(3)}
            )
    with rl.Trainer.resume(tmp_path) as resumed:
        assert same_bits(resumed.weights(), halved)


def test_the_curriculum_example_opens_a_lock_that_plain_training_cannot():
    example = runpy.run_path(str(PROJECT / "examples/curriculum.py"))
    assert (example["score"](example["DIGITS"]), example["score"](example["CURRICULUM"])) == (0, 1)


class Projecting(torch.nn.Linear):
    def __init__(self, input_size, mistake=None):
        super().__init__(input_size, 4)
        self.weight.data.copy_(torch.from_numpy(np.random.randn(4, input_size)))
        self.mistake, self.projection = mistake, torch.randn(4, 4) if mistake == "tensor" else torch.eye(4)

    def forward(self, obs):
        features = super().forward(obs) @ self.projection
        return torch.nn.functional.dropout(features, 0.5, training=self.training or self.mistake == "dropout")


@pytest.mark.parametrize(
    ("mistake", "message"), [("tensor", "`projection`.*register_buffer"), ("dropout", "in evaluation mode")]
)
def test_randomness_that_workers_would_not_share_is_refused(mistake, message, tmp_path):
    with pytest.raises(rl.InputError, match=message):
        rl.Trainer(small(Walk, model={"encoder": Projecting, "config": {"mistake": mistake}}), out=tmp_path)


def test_first_weights_drawn_from_numpy_follow_the_seed_and_leave_the_scripts_stream_alone(tmp_path):
    weights = []
    for script_seed in (1, 2):
        np.random.seed(script_seed)
        with rl.Trainer(small(Walk, model={"encoder": Projecting}), out=tmp_path / str(script_seed)) as trainer:
            weights.append(trainer.weights())
        assert np.random.rand() == np.random.RandomState(script_seed).rand()
    assert same_bits(*weights)
