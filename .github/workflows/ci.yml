# Sets up a machine like the one that .ci/run was written on. This file has not yet run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    # .ci/run installs Debian 12's compilers, as root.
    container: python:3.11-bookworm
    timeout-minutes: 60
    env:
      CUDA_HOME: /opt/toolkit/nvidia/cu13
      # Set this repository variable to PyTorch's CPU index, to save a download of several GB.
      PIP_EXTRA_INDEX_URL: ${{ vars.PIP_EXTRA_INDEX_URL }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # .ci/installs clones the checkout
          persist-credentials: false
      - name: Let git read a checkout that another user owns
        run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install nvcc
        working-directory: tools
        run: pip install --target /opt/toolkit "$(python -c 'import launch; print(launch.TOOLKIT)')"
      - run: .ci/run
