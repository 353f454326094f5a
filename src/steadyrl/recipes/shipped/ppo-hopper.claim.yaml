format_version: 1
metric: return_mean
at_least: 2000
steps: 999_424
scored_by: last_weights
episodes: 20
holds_for: every_seed
seeds: [21, 22, 23]
extra: mujoco
published:
  - {score: "2,410 ± 10", steps: 1_000_000, source: "RL Baselines3 Zoo, on v3"}
  - {score: "2,383 ± 272", steps: 1_000_000, source: "CleanRL, on v4"}
  - {score: "2,609 ± 701", steps: 1_000_000, source: "Tianshou, on v3"}
