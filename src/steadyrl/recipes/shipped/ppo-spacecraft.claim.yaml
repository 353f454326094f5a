format_version: 1
metric: custom.arrival
at_least: 0.95
steps: 81_920
scored_by: last_weights
episodes: 100
holds_for: every_seed
seeds: [11, 12, 13]
