format_version: 1
metric: return_mean
at_least: 4500
steps: 614_400
scored_by: last_weights
episodes: 20
holds_for: every_seed
seeds: [11, 12, 13]
extra: mujoco
published:
  - {score: "5,819 ± 664", steps: 1_000_000, source: "RL Baselines3 Zoo, on v3"}
  - {score: "1,443 ± 46", steps: 1_000_000, source: "CleanRL, on v4"}
  - {score: "5,784 ± 1,244", steps: 1_000_000, source: "Tianshou, on v3"}
