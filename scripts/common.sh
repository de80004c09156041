# Sourced by the scripts beside it. Leaves them in the project's root.
# shellcheck shell=bash

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 2
}

# A script's usage is the comment below its first line.
usage() { sed -n '2,/^$/s/^# \?//p' "scripts/${0##*/}"; }

# For the arguments that a script does not know.
help_or_refuse() {
  [[ $1 == -h || $1 == --help ]] || die "unknown argument '$1'; see scripts/${0##*/} --help"
  usage
  exit 0
}

# One compiler for each core, as far as memory allows 1.5 GiB for each.
parallel_jobs() {
  local bytes limit file jobs
  bytes=$(($(awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo) * 1024))
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    limit=$(cat "$file" 2>/dev/null) || continue
    if [[ $limit != max ]] && ((limit < bytes)); then bytes=$limit; fi
  done
  jobs=$((bytes / (1536 << 20)))
  if ((jobs > $(nproc))); then jobs=$(nproc); fi
  echo $((jobs > 0 ? jobs : 1))
}

apt_get_as_root() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=120 "$@")
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "there is no sudo; as root, run: apt-get $*"
    command=(sudo "${command[@]}")
  fi
  "${command[@]}" >&2
}

# An unrelated source that is broken must not stop the install, which fails by itself if a package cannot be had.
update_package_lists() { (apt_get_as_root update) || say "some package lists were not updated"; }

install_packages() {
  command -v dpkg-query >/dev/null || {
    say "this is not Debian; assuming that the equivalents of these are installed: $*"
    return
  }
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status} ' "$package" 2>/dev/null) =~ (^| )installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  say "installing ${missing[*]}"
  update_package_lists
  apt_get_as_root install -y --no-install-recommends "${missing[@]}"
}

# make_venv FOLDER REQUIREMENTS...: does nothing while the requirements are those it was made from.
make_venv() {
  local folder=$1 wanted
  shift
  wanted=$(pwd -P && cat "$@")
  [[ -x $folder/bin/python && $(cat "$folder/made-from" 2>/dev/null) == "$wanted" ]] && return
  say "installing Python packages into $folder"
  /usr/bin/python3 -m venv --clear "$folder"
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "${@/#/--requirement=}" >&2
  echo "$wanted" >"$folder/made-from"
}
