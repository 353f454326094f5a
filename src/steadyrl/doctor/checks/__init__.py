"""The built-in checks. Each is a function of a `Chart` that yields findings, as a user's own check is."""

from steadyrl.doctor.checks import env, policy, rewards, stability

CHECKS = (
    env.nondeterministic_env,
    env.observation_out_of_space,
    env.observation_outliers,
    env.observation_scale,
    env.endless_episodes,
    rewards.no_reward_signal,
    rewards.reward_scale,
    rewards.performance_collapse,
    policy.dead_parameters,
    policy.entropy_target,
    policy.action_saturation,
    policy.std_collapse,
    policy.entropy_frozen,
    stability.low_update_ratio,
    stability.non_finite,
    stability.kl_spike,
    stability.value_divergence,
    stability.gradient_explosion,
)
