repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and pyright
        entry: make lint
        language: system
        types_or: [python, jupyter, toml]
        pass_filenames: false
