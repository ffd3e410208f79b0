site_name: Leadline
site_dir: build/site
use_directory_urls: false  # so that the pages also open from disk

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            docstring_style: google
            members: false  # a class shows only the members that its page lists
            inherited_members: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Tutorials:
      - getting-started.md
      - own-idea.md
      - nq-study.md
      - examples.md
  - Guides:
      - data.md
      - cache.md
      - forecaster.md
      - models.md
      - instruments.md
      - own-features.md
      - own-models.md
      - controllers.md
      - live.md
      - production.md
      - backtest.md
      - strategies.md
      - paper.md
      - agents.md
      - components.md
      - offline.md
      - validation.md
      - tuning.md
      - registry.md
      - kernels.md
      - plasticity.md
  - Reference:
      - usage.md
      - Python:
          - reference/data.md
          - reference/forecast.md
          - reference/trading.md
          - reference/agents.md
          - reference/research.md
          - reference/plasticity.md
          - reference/errors.md
      - settings.md
      - formats.md
      - features.md
      - simulator.md
      - hftbacktest.md
      - runs.md
      - performance.md
  - Contributing:
      - developing.md
      - architecture.md
