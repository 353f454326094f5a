format_version: 1
metric: return_mean
at_least: 475
steps: 61_440
scored_by: last_weights
episodes: 100
holds_for: every_seed
seeds: [11, 12, 13]
quick: true
published:
  - {score: "500 ± 0", steps: 100_000, source: "RL Baselines3 Zoo"}
  - {score: "490 ± 6", steps: 500_000, source: "CleanRL"}
