format_version: 1
metric: return_mean
at_least: -250
steps: 20_000
scored_by: last_weights
episodes: 50
holds_for: every_seed
seeds: [14, 15, 16]
