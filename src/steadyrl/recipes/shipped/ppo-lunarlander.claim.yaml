format_version: 1
metric: return_mean
at_least: 200
steps: 999_424
scored_by: last_weights
episodes: 100
holds_for: every_seed
seeds: [17, 18, 19]
extra: box2d
published:
  - {score: "242 ± 32", steps: 1_000_000, source: "RL Baselines3 Zoo, on v2"}
