site_name: mine_ib
nav:
  - index.md
  - Information bottleneck:
      - training.md
      - pretrained-backbones.md
      - custom-training.md
      - multi-view.md
      - per-position.md
      - codec.md
      - sweeps.md
      - penalties.md
      - method.md
  - Applications:
      - tabular-data.md
      - cross-validation.md
      - fairness.md
      - independent-codes.md
      - feature-selection.md
      - information-plane.md
      - mutual-information.md
      - time-series.md
      - dependent-samples.md
      - gans.md
  - Reference:
      - command-line.md
      - reading-files.md
      - results.md
      - speed.md
      - limits.md
      - code.md
      - api.md
markdown_extensions:
  - tables
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            inherited_members: [beta]
            heading_level: 3
            merge_init_into_class: true
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
