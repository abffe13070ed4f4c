# The hook is `make lint`, so that it uses the same tools and versions as CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the import rules
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, toml]
