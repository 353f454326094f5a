format_version: 1
metric: success_rate
at_least: 0.95
steps: 20_000
scored_by: last_weights
episodes: 100
holds_for: every_seed
seeds: [11, 12, 13]
extra: panda
