name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default. The newest JAX needs the other.
          python-version: |
            3.13
            3.11
      - run: .ci/run
      # `.ci/run` takes only a sample of the sweeps.
      - if: github.event_name == 'schedule'
        run: make test-slow
