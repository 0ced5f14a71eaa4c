# The hooks run the tools that `make setup` installs, so their versions are those of pyproject.toml and of CI.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: import-rules
        name: import rules
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
