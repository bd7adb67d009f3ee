# GitHub's Macs have Apple's compiler, but a virtual GPU that may lack simdgroup matrices.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: macos-15
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip wheel --no-deps --wheel-dir dist .
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl

  kernels:
    needs: wheel
    strategy:
      fail-fast: false
      matrix:
        include: # Metal 3.2 and 4.0, with one wheel under the oldest and the newest torch
          - { runner: macos-15, torch: 2.11.0 }
          - { runner: macos-26, torch: 2.16.0 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    env:
      PYTORCH_MPS_HIGH_WATERMARK_RATIO: "0.0" # the virtual GPU understates its memory
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v5
        with:
          name: wheel
          path: dist
      - name: Install
        run: python -m pip install "torch==${{ matrix.torch }}" "$(ls dist/*.whl)[dev]"
      - name: Give the wheel's extension to the checkout, which `python -m` imports first
        run: unzip dist/*.whl 'mps_ops/_C.*.so'
      - name: Compile every kernel variant
        run: python -m tools.compile_variants
      - name: Compile each tile as Metal 3.1, as on macOS 14
        if: ${{ !cancelled() && matrix.torch == '2.16.0' }}
        run: python -m tools.compile_variants --for-each-tile 6 --without MPP
        env:
          PYTORCH_MPS_METAL_VERSION: "3.1"
      - name: Run the families that this GPU supports
        if: ${{ !cancelled() }}
        run: mps-ops doctor --json | tee doctor.json
        shell: bash
      - name: Run the tests that this GPU supports
        if: ${{ !cancelled() }}
        run: python -m pytest -q -p tools.macos.skip_simdgroup
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: doctor-${{ matrix.runner }}
          path: doctor.json
