format_version: 1
metric: return_mean
at_least: 475
steps: 153_600
scored_by: last_weights
episodes: 100
holds_for: every_seed
seeds: [11, 12, 13]
published:
  - {score: "495 ± 7", steps: 500_000, source: "CleanRL"}
