#!/usr/bin/env bash
# Installs, into .servers/, the servers that are not on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.servers
PATH=$PATH:/usr/sbin:$prefix/bin

missing=()
for pair in nginx:nginx; do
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

# Without conda, Debian's packages can be unpacked in place, which needs no root.
if command -v apt-get >/dev/null; then
  mkdir -p "$prefix/bin" "$prefix/apt/partial"
  apt=(apt-get -qq -o "Dir::State::Lists=$prefix/apt")
  if "${apt[@]}" update && (cd "$prefix" && "${apt[@]}" download nginx); then
    dpkg --extract "$prefix"/nginx_*.deb "$prefix/debian"
    ln -sf ../debian/usr/sbin/nginx "$prefix/bin/nginx"
    nginx -v && exit 0
  fi
fi

echo "The tests need: ${missing[*]}. Put them on the PATH (apt install, brew install)," >&2
echo "or install micromamba, mamba or conda, and run this again." >&2
exit 1
