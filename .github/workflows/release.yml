# Builds the archives and the wheels for a version's tag, and attaches them to a draft release.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup target add aarch64-unknown-linux-gnu
      - run: scripts/release x86_64-unknown-linux-gnu aarch64-unknown-linux-gnu
      - uses: actions/upload-artifact@v4
        with:
          name: agents
          path: target/dist/bin/
      - uses: actions/upload-artifact@v4
        with:
          name: archives-linux
          path: |
            target/dist/*.tar.gz
            target/dist/*.whl

  macos:
    needs: linux
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: agents
          path: target/dist/bin
      - run: chmod +x target/dist/bin/*
      - run: rustup target add aarch64-apple-darwin x86_64-apple-darwin
      - run: scripts/release aarch64-apple-darwin x86_64-apple-darwin
      - uses: actions/upload-artifact@v4
        with:
          name: archives-macos
          path: |
            target/dist/*.tar.gz
            target/dist/*.whl

  publish:
    needs: macos
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: archives-*
          merge-multiple: true
      - run: sha256sum -- *.tar.gz *.whl >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes -- *.tar.gz *.whl SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
