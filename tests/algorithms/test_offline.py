"""The offline algorithms, against their losses written out in plain PyTorch over the raw weights."""

import numpy as np
import pytest
import torch
from support import rows, train
from torch.distributions import Categorical, Normal
from torch.nn.functional import linear

import steadyrl as rl
from steadyrl.core.tree import merged, nest
from steadyrl.nets.columns import batch_at, fetch

EPISODES, LENGTH, GAMMA = 10, 6, 0.9


def stored(folder, *, discrete):
    """An observation begins with its row's number. Even episodes terminate, and odd ones are truncated."""
    generator, count = np.random.default_rng(0), EPISODES * LENGTH
    obs = np.float32(np.c_[np.arange(count) / count, generator.normal(size=count)])
    after = np.roll(obs, -1, 0)
    last = np.arange(count) % LENGTH == LENGTH - 1
    after[last] = generator.normal(size=(EPISODES, 2))
    terminals = last & (np.arange(count) // LENGTH % 2 == 0)
    arrays = {"observations": obs, "next_observations": after, "terminals": terminals, "timeouts": last & ~terminals}
    arrays["rewards"] = np.float32(generator.normal(size=count))
    if discrete:
        arrays["actions"] = generator.integers(3, size=count)
        arrays["action_mask"] = np.arange(3) != (arrays["actions"][:, None] + 1) % 3
    else:
        arrays["actions"] = np.float32(generator.uniform(-1, 1, (count, 2)))
    np.savez(folder / "steps.npz", **arrays)
    return arrays


def config_of(folder, algorithm, **settings):
    config = {
        "data": {"path": folder / "steps.npz", "time_limit": None},
        "collect_steps": 4,
        "report_every": 4,
        "stop": {"steps": 8},
        "algorithm": {"batch_size": 32, "lr": 0.03} | algorithm,
        "model": {"hidden": [8], "layer_norm": False},
        "observations": {"normalize": False},
        "numerics": {"compile": False, "threads": 1},
    }
    return merged(config, settings)


class Case:
    """A learner after a few updates, so that its targets lag, and its next batch."""

    def __init__(self, folder, algorithm, *, discrete, **settings):
        self.arrays = stored(folder, discrete=discrete)
        with rl.Trainer(config_of(folder, algorithm, **settings), out=folder / "run") as trainer:
            trainer.train()
            run = trainer._session.run
            learner, live = run.learners["default"], run.schedules.at("default", 4)
            stack = next(learner._feed.batches(None, range(4, 8), live))
        self.batch = nest({path: torch.tensor(it) for path, it in fetch(batch_at(stack, 0)).items()})
        self.algorithm, self.live = learner.algorithm, learner._update._live
        self.weights = learner.algorithm.state_dict(keep_vars=True)
        (self.key,) = learner.algorithm.spaces.observation.parts
        self.obs, self.after = self.batch["obs"][self.key], self.batch["next_obs"][self.key]
        self.mask, (self.action,) = self.batch["obs"].get("action_mask"), self.batch["action"].values()
        self.rows = (self.obs[:, 0] * EPISODES * LENGTH).round().long().tolist()

    def layer(self, name, inputs):
        return linear(inputs, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def network(self, body, head, *inputs):
        return self.layer(head, self.layer(f"{body}.dense.0", torch.cat(inputs, -1)).relu())

    def log_prob(self, outputs, log_std):
        if self.mask is None:
            return Normal(outputs.tanh(), self.weights[log_std].exp()).log_prob(self.action).sum(-1)
        return Categorical(logits=outputs.masked_fill(~self.mask, -torch.inf)).log_prob(self.action[:, 0])

    def check(self, wanted, loss=None):
        """Its value, and its gradient for every parameter."""
        got = (loss or self.algorithm.loss)(self.batch, self.batch.get("noise", {}), self.live).total
        trained = [it for it in self.algorithm.parameters() if it.requires_grad]
        gradients = (torch.autograd.grad(it, trained, materialize_grads=True) for it in (got, wanted))
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("discrete", [False, True])
def test_cloning_is_the_default_and_minimises_the_negative_log_likelihood(tmp_path, discrete):
    case = Case(tmp_path, {}, discrete=discrete)
    outputs = case.network("model.policy_body", f"model.heads.{'logits' if discrete else 'mean'}", case.obs)
    assert (case.mask is not None) == discrete
    case.check(-case.log_prob(outputs, "model.log_std").mean())
    with pytest.raises(rl.InputError, match="learns no value"):
        rl.load_policy(tmp_path / "run").value([0, 0], mask=[1, 1, 1] if discrete else None)


@pytest.mark.parametrize("scale", [None, 0.5])
def test_marwil_weights_by_the_advantage_of_the_return_to_go(tmp_path, scale):
    case = Case(tmp_path, {"beta": 2, "gamma": GAMMA, "max_weight": 3, "advantage_scale": scale}, discrete=True)

    def value(obs):
        return case.network("model.value_body", "model.value_head", obs)[..., 0]

    returns = []
    for row in case.rows:
        last = row - row % LENGTH + LENGTH - 1
        total = value(torch.tensor(case.arrays["next_observations"][last])).item() * case.arrays["timeouts"][last]
        for reward in case.arrays["rewards"][row : last + 1][::-1]:
            total = reward + GAMMA * total
        returns.append(float(total))
    advantage = torch.tensor(returns) - value(case.obs)
    weight = (2 * advantage / (scale or advantage.square().mean().sqrt())).exp().clamp(max=3).detach()
    log_prob = case.log_prob(case.network("model.policy_body", "model.heads.logits", case.obs), None)
    assert weight.min() < 3 == weight.max()
    case.check((advantage.square() / 2 - weight * log_prob).mean())


@pytest.mark.parametrize("burn_in", [0, LENGTH])
def test_cloning_with_memory_learns_what_the_actor_computes_turn_by_turn(tmp_path, burn_in):
    model = {"memory": "gru", "memory_size": 4, "burn_in": burn_in, "sequence_length": 4 if burn_in else 1}
    case = Case(tmp_path, {}, discrete=True, model=model)
    cell, logits = torch.nn.GRUCell(8, 4), []
    names = {
        f"{kind}_{own}": f"model.recurrent.{ours}.{kind}"
        for kind in ("weight", "bias")
        for own, ours in (("ih", "from_input"), ("hh", "from_state"))
    }
    for row in case.rows:
        state = torch.zeros(4)
        for obs in case.arrays["observations"][row - min(burn_in, row % LENGTH) : row + 1]:
            inputs = case.layer("model.policy_body.dense.0", torch.tensor(obs)).relu()
            state = torch.func.functional_call(
                cell, {key: case.weights[it] for key, it in names.items()}, (inputs, state)
            )
        logits.append(case.layer("model.heads.logits", state))
    case.check(-case.log_prob(torch.stack(logits), None).mean())


@pytest.mark.parametrize("discrete", [False, True])
def test_iql_has_the_papers_three_losses(tmp_path, discrete):
    case = Case(tmp_path, {"name": "iql", "expectile": 0.8, "beta": 5, "max_weight": 1.5}, discrete=discrete)

    def q(critic):
        if discrete:
            return case.network(f"{critic}.body", f"{critic}.head", case.obs).gather(1, case.action)[:, 0]
        return case.network(f"{critic}.body", f"{critic}.head", case.obs, case.action)[:, 0]

    value, next_value = (
        case.network("state_value.body", "state_value.head", it)[:, 0] for it in (case.obs, case.after)
    )
    advantage = torch.min(q("targets.critics.0"), q("targets.critics.1")) - value
    value_loss = ((0.8 - (advantage < 0).float()).abs() * advantage**2).mean()
    target = case.batch["reward"] + case.batch["discount"] * next_value.detach()
    critic_loss = ((q("critics.0") - target) ** 2 + (q("critics.1") - target) ** 2).mean() / 2
    outputs = case.network("actor.body", f"actor.heads.{'logits' if discrete else 'mean'}", case.obs)
    actor_loss = -((5 * advantage.detach()).exp().clamp(max=1.5) * case.log_prob(outputs, "actor.log_std")).mean()
    assert advantage.min() < 0 < advantage.max()
    case.check(value_loss + critic_loss + actor_loss)


def test_td3_bc_has_the_papers_actor_loss(tmp_path):
    case = Case(tmp_path, {"name": "td3_bc"}, discrete=False)
    action = case.network("actor.body", "actor.head", case.obs).tanh()
    q = case.network("critics.0.body", "critics.0.head", case.obs, action)
    wanted = -2.5 / q.abs().mean().detach() * q.mean() + torch.nn.functional.mse_loss(action, case.action)
    case.check(wanted, case.algorithm.stages()[1].loss)


def test_the_cloning_term_of_fine_tuning_is_in_units_of_q(tmp_path):
    case = Case(tmp_path, {"name": "td3", "cloning_coef": 2}, discrete=False, data={"share": 1})
    action = case.network("actor.body", "actor.head", case.obs).tanh()
    q = case.network("critics.0.body", "critics.0.head", case.obs, action)
    wanted = 2 * q.abs().mean().detach() * torch.nn.functional.mse_loss(action, case.action) - q.mean()
    case.check(wanted, case.algorithm.stages()[1].loss)


def test_cql_adds_the_log_sum_exp_over_legal_actions_to_double_dqn(tmp_path):
    case = Case(tmp_path, {"name": "cql", "alpha": 0.7, "dueling": False}, discrete=True)

    def q(model, obs):
        return case.network(f"{model}.body", f"{model}.streams.0.output", obs)

    best = q("model", case.after).masked_fill(~case.batch["next_obs"]["action_mask"], -1e9).argmax(1, keepdim=True)
    target = case.batch["reward"] + case.batch["discount"] * q("targets.model", case.after).gather(1, best)[:, 0]
    taken = q("model", case.obs).gather(1, case.action)[:, 0]
    penalty = q("model", case.obs).masked_fill(~case.mask, -torch.inf).logsumexp(1) - taken
    case.check(torch.nn.functional.huber_loss(taken, target) + 0.7 * penalty.mean())


def test_validation_is_on_episodes_that_are_never_learned_from(tmp_path):
    """Each episode shows its own number and keeps to one random action, so only the training set can be learned."""
    episode = np.arange(40).repeat(2)
    actions = np.random.default_rng(0).integers(4, size=40)[episode]
    np.savez(tmp_path / "steps.npz", obs=np.eye(40, dtype=np.float32)[episode], actions=actions, episode=episode)
    config = config_of(tmp_path, {}, data={"validation": 0.5}, collect_steps=40, stop={"steps": 80})
    last = train(config, tmp_path / "run") and rows(tmp_path / "run")[-1]["policies"]["default"]
    assert last["accuracy"] == 1 and last["validation_accuracy"] < 0.6
    assert last["validation_loss"] > 1 > 10 * last["loss"]


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ({"name": "cql"}, {}, "cql, which needs one Discrete action.*iql or td3_bc"),
        ({"name": "td3_bc", "exploration_noise": 0.2}, {}, "does not explore"),
        ({"gamma": 0.5}, {}, "beta is 0"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, algorithm, settings, message):
    stored(tmp_path, discrete=False)
    with pytest.raises(rl.InputError, match=message):
        train(config_of(tmp_path, algorithm, **settings), tmp_path / "run")
