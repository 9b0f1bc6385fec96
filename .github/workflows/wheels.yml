name: Test and build the wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-14]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # In CI, a test whose Debian package is missing fails. These runners have none of them.
      - run: env -u CI scripts/test

  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          # A wheel needs a system as new as the one that built it, so this is the oldest.
          - { runner: ubuntu-22.04, cc: gcc-12, cxx: g++-12 }
          # llama.cpp's backends for the newest ARM CPUs need GCC 14.
          - { runner: ubuntu-24.04-arm, cc: gcc-14, cxx: g++-14 }
          - { runner: macos-14, cc: clang, cxx: clang++ }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build
        run: scripts/wheels dist
        env:
          CC: ${{ matrix.cc }}
          CXX: ${{ matrix.cxx }}
      - name: Install and answer with no compiler on the PATH
        run: |
          home=$RUNNER_TEMP/installed
          python -m venv "$home"
          PATH=$home/bin pip install --no-index --find-links dist dist/draftline-*.whl
          PATH=$home/bin draftline run "Why is the sky blue?" -m HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0 \
            --gpu-layers 0 --kernels on --temp 0 -n 20 --json >reply.json
          jq --exit-status '.kernels and .repeatable and .generated_tokens > 0' reply.json
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/*.whl
