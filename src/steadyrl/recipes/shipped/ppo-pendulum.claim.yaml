format_version: 1
metric: return_mean
at_least: -200
steps: 98_304
scored_by: last_weights
episodes: 100
holds_for: every_seed
seeds: [11, 12, 13]
published:
  - {score: "-172 ± 104", steps: 100_000, source: "RL Baselines3 Zoo"}
