format_version: 1
metric: return_mean
at_least: 8000
steps: 300_000
scored_by: last_weights
episodes: 20
holds_for: every_seed
seeds: [11]
extra: mujoco
published:
  - {score: "9,535 ± 100", steps: 1_000_000, source: "RL Baselines3 Zoo, on v3"}
  - {score: "9,635 ± 1,424", steps: 1_000_000, source: "CleanRL, on v4"}
  - {score: "12,139 ± 1,049", steps: 1_000_000, source: "Tianshou, on v3"}
