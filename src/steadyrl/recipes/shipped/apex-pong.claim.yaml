format_version: 1
metric: return_mean
at_least: 19
steps: 400_000
scored_by: own_evaluation
episodes: 20
holds_for: every_seed
seeds: [21, 22, 23, 24, 25]
extra: atari
published:
  - {score: "about 19", steps: 3_000_000, source: "RLlib"}
