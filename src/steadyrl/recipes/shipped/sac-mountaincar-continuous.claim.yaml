format_version: 1
metric: return_mean
at_least: 90
steps: 50_000
scored_by: last_weights
episodes: 100
holds_for: every_seed
seeds: [11, 12, 13]
published:
  - {score: "94.7 ± 1.1", steps: 50_000, source: "RL Baselines3 Zoo"}
