#!/usr/bin/env bash
# Installs nginx, Redis and MinIO from conda-forge into .servers/, unless they are on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.servers
PATH=$PATH:/usr/sbin:$prefix/bin

missing=()
# Each pair is program:package.
for pair in nginx:nginx redis-server:redis-server minio:minio-server; do
  command -v "${pair%%:*}" >/dev/null || missing+=("${pair##*:}")
done
[ ${#missing[@]} -gt 0 ] || exit 0

for installer in micromamba mamba conda; do
  if command -v $installer >/dev/null; then
    [ -d "$prefix/conda-meta" ] && verb=install || verb=create
    exec $installer $verb --yes --quiet --prefix "$prefix" --override-channels \
      --channel conda-forge "${missing[@]}"
  fi
done

echo "The tests need these programs: ${missing[*]}." >&2
echo "Install micromamba, mamba or conda and run this again, or put nginx, redis-server" >&2
echo "(apt install, brew install) and minio (conda-forge, brew install) on the PATH." >&2
exit 1
