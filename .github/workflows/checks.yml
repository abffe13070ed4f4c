name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      PYTHON: python3  # the matrix's, not the system's
    strategy:
      fail-fast: false
      matrix:
        include:  # the two Pythons resolve different versions of JAX
          - {python: "3.11", command: .ci/run}
          - {python: "3.13", command: .ci/run}
          - {python: "3.11", command: make test-oldest}
          - {python: "3.13", command: make test-package faults}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the last release's examples are read from the history
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}
