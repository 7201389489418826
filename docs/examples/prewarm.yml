# A GitHub Actions workflow that builds the kernels for two AMD GPUs on a runner that has none.
# It expects aiter_lite's source in third_party/aiter_lite, as a submodule say; a git URL works too.
name: prewarm
on: [push, pull_request]

jobs:
  prewarm:
    runs-on: ubuntu-latest
    container: python:3.15-bookworm
    env:
      AITER_LITE_CACHE: kernel-cache
      GPU_ARCHS: gfx942,gfx950
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - name: Install
        run: |
          apt-get update
          apt-get install -y --no-install-recommends clang-22 lld-22
          pip install ./third_party/aiter_lite
      - name: Work out the cache key
        id: key
        run: |
          kernels=$(aiter-lite prewarm --key)
          compilers=$( (clang++-22 --version; c++ --version) | sha256sum | cut -c1-12)
          echo "key=$kernels-$compilers" >> "$GITHUB_OUTPUT"
      - uses: actions/cache@v4
        with:
          path: kernel-cache
          key: ${{ steps.key.outputs.key }}
          restore-keys: aiter_lite-v1-
      - name: Build what is missing
        run: |
          aiter-lite cache gc --max-size 500M
          aiter-lite prewarm
      - uses: actions/upload-artifact@v4
        with:
          name: kernel-cache
          path: kernel-cache
