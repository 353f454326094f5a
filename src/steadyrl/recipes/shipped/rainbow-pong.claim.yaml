format_version: 1
metric: return_mean
at_least: 18
steps: 600_000
scored_by: own_evaluation
episodes: 20
holds_for: every_seed
seeds: [11]
extra: atari
published:
  - {score: "19", steps: 1_000_000, source: "Tianshou"}
