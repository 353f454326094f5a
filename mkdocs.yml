# `make docs` builds the site into site/. A broken link or anchor, or a page that is not in `nav`, fails it.
site_name: steadyrl
site_description: Reinforcement learning that gives the same result at any worker count, resumes exactly, and is fast.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site asks nothing of other hosts
  icon: {logo: material/chart-bell-curve-cumulative}
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - navigation.top
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
      toggle: {icon: material/weather-night, name: Dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo
      toggle: {icon: material/weather-sunny, name: Light mode}
extra_css: [assets/style.css]
use_directory_urls: false
exclude_docs: /tools/
hooks: [docs/tools/commands.py]

plugins:
  - search: {separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'} # so that `lr` finds `algorithm.lr=1e-4`
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

nav:
  - Home: index.md
  - Tutorials:
      - install.md
      - tutorials/first-agent.md
      - tutorials/own-env.md
      - tutorials/debugging.md
      - tutorials/scaling.md
  - How-to guides:
      - Train:
          - training.md
          - choosing.md
          - notebooks.md
          - watching.md
          - repeating.md
          - live-control.md
          - recipes.md
          - tuning.md
      - Envs and models:
          - envs.md
          - observations.md
          - Several agents: multi-agent.md
          - simulators.md
          - tensor-envs.md
          - Your own networks and losses: customizing.md
      - Hard tasks:
          - The doctor: doctor.md
          - exploration.md
          - memory.md
          - hindsight.md
      - After training:
          - comparing.md
          - Loggers, reports and export: results.md
          - Serving: serving.md
      - Logged data:
          - data.md
          - offline.md
          - fitted-q.md
      - Scale:
          - clusters.md
          - storage.md
          - gpu.md
      - Switch to steadyrl:
          - from-sb3.md
          - from-rllib.md
          - from-tune.md
          - importing.md
  - Reference:
      - commands.md
      - settings.md
      - defaults.md
      - metrics.md
      - Recipes' scores: scores.md
      - Simulator protocol: protocol.md
      - Python API:
          - What is public: api.md
          - Training: reference/training.md
          - Runs: reference/runs.md
          - Policies: reference/policies.md
          - Tuning: reference/tune.md
          - Envs: reference/envs.md
          - HTTP client: reference/client.md
          - Conversion: reference/converting.md
          - Extension: reference/extend.md
      - Algorithms:
          - ppo.md
          - impala.md
          - pqn.md
          - sac.md
          - td3.md
          - DQN, Rainbow and Ape-X: off-policy.md
          - iqn.md
  - Explanation:
      - Compared with RLlib and Stable-Baselines3: alternatives.md
      - performance.md
      - architecture.md
      - compiler.md
