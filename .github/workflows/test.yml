# Runs the README's commands on a fresh machine of each kind.
name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, run: scripts/run, test: scripts/test }
          - { os: macos-latest, run: scripts/run, test: scripts/test }
          - { os: windows-latest, run: scripts\run.cmd, test: scripts\test.cmd }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Generate
        run: ${{ matrix.run }} generate --preset prose -n 40 "Write a story about a night porter."
        env:
          GITHUB_TOKEN: ${{ github.token }} # Runners share addresses, and so the API's rate limit.
      - name: Test
        run: ${{ matrix.test }}
