format_version: 1
metric: return_mean
at_least: 475
steps: 2000
scored_by: last_weights
episodes: 20
holds_for: every_seed
seeds: [11, 12, 13]
