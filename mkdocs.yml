site_name: optx_safe
theme:
  font: false
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
nav:
  - index.md
  - migrating.md
  - accumulation.md
  - train-step.md
  - moving-to-train-step.md
  - attention.md
  - planning.md
  - sharding.md
  - half-precision.md
  - 8-bit-state.md
  - memory.md
  - embeddings.md
  - finetuning.md
  - debugging.md
  - contract.md
  - devices.md
  - frameworks.md
  - performance.md
  - architecture.md
  - api.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
