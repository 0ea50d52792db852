# What `make lint`, `make format` and `make sanitize` need. It is apart so that a first build does not wait for it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - buildifier=8.5.1
  - clang-22=22.1.0
  - compiler-rt22=22.1.0
  - clang-tools=22.1.0
  - ruff=0.16.9
  - mypy=2.3.0
