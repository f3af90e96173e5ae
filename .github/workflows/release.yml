# Builds the packages and the image for x86-64 and Arm. For a tag such as v1.2.3, it also pushes the image and drafts a
# release with the packages.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: amd64 }
          - { runner: ubuntu-24.04-arm, arch: arm64 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install the tools
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install --profile minimal "$rust"
          rustup default "$rust"
          python3 -m venv "$RUNNER_TEMP/tools"
          "$RUNNER_TEMP/tools/bin/pip" install --requirement packaging/requirements.txt
          echo "$RUNNER_TEMP/tools/bin" >>"$GITHUB_PATH"
      - name: Build the packages
        run: packaging/build
      - name: Try the archive
        run: |
          mkdir target/archive
          tar --extract --file target/packages/*.tar.gz --directory target/archive --strip-components 1
          PATH=$PWD/target/archive/bin:$PATH tests/packages/fault
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: test "$(target/archive/bin/highwater --version)" = "highwater ${GITHUB_REF_NAME#v}"
      # The archive's binary takes the place of the Dockerfile's build stage.
      - name: Build the image
        env:
          ARCH: ${{ matrix.arch }}
        run: |
          docker build --file deploy/Dockerfile --build-context build=target/archive/bin --tag "highwater:$ARCH" .
          docker run --rm --interactive "highwater:$ARCH" bash <tests/packages/fault
          docker save --output "target/image-$ARCH.tar" "highwater:$ARCH"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          if-no-files-found: error
          path: |
            target/image-*.tar
            target/packages/highwater*

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - name: Push the image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for arch in amd64 arm64; do
            docker load --input "image-$arch.tar"
            docker tag "highwater:$arch" "$image-$arch"
            docker push "$image-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Draft the release
        working-directory: packages
        run: |
          sha256sum highwater* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag \
            --notes "CHANGELOG.md lists the changes." highwater* SHA256SUMS
