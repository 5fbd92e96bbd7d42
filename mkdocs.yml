site_name: optx_safe
theme:
  name: material
  font: false
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
nav:
  - index.md
  - half-precision.md
  - accumulation.md
  - finetuning.md
  - any-optimizer.md
  - contract.md
  - devices.md
  - frameworks.md
  - migrating.md
  - performance.md
  - architecture.md
  - api.md
validation:
  anchors: warn
  omitted_files: warn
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
