format_version: 1
metric: return_mean
at_least: 475
steps: 50_000
scored_by: last_weights
episodes: 100
holds_for: every_seed
seeds: [14, 15, 16]
published:
  - {score: "500 ± 0", steps: 50_000, source: "RL Baselines3 Zoo"}
  - {score: "489 ± 16", steps: 500_000, source: "CleanRL"}
