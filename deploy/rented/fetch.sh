#!/usr/bin/env bash
# usage: fetch.sh HOST DESTINATION [OPTION VALUE]...
#
# Bring a run back from an ssh host: its newest snapshot, its events and curves, and train.log.
# DESTINATION becomes a run folder, which every command takes. It must not exist yet.
#
#   --run FOLDER        the --out of the run on the host (default: run)
#   --dir FOLDER        as given to start.sh
#   --ssh-config FILE   in place of ~/.ssh/config
set -euo pipefail

# shellcheck source-path=SCRIPTDIR source=common.sh
. "$(dirname "$0")/common.sh"

case ${1:--h} in -*) usage && exit 0 ;; esac
[ $# -ge 2 ] || fail "give a host and a destination; see $0 --help"
host=$1 destination=${2%/} run=run
shift 2
while [ $# -gt 0 ]; do
    [ $# -gt 1 ] || fail "$1 needs a value"
    case $1 in
    --run) run=$2 ;;
    *) common_option "$1" "$2" ;;
    esac
    shift 2
done
[ ! -e "$destination" ] || fail "$destination exists; choose another destination"

# Snapshots' names sort from oldest to newest. GNU tar exits 1 if a log grew while it was read.
# shellcheck disable=SC2016 # this expands on the host
pack='
home=$PWD
cd -- "$1" 2>/dev/null && [ -f run.json ] || { echo "error: there is no run at $1" >&2; exit 2; }
set --
for name in *; do [ "$name" = snapshots ] || set -- "$@" "./$name"; done
for manifest in snapshots/*/manifest.json; do newest=${manifest%/*}; done
if [ -d "$newest" ]; then set -- "$@" "$newest"; else echo "warning: no snapshot yet" >&2; fi
[ ! -f "$home/train.log" ] || set -- "$@" -C "$home" train.log
tar -cf - --exclude="*.unfinished" "$@" || [ $? -eq 1 ] || exit
[ "$newest" = "snapshots/*" ] || [ -f "$newest/manifest.json" ] ||
    { echo "error: the snapshot was replaced meanwhile; try again" >&2; exit 1; }
'

mkdir -p -- "$(dirname -- "$destination")"
partial=$(mktemp -d "$destination.XXXXXX")
trap 'rm -rf -- "$partial"' EXIT
remote sh -c "$pack" - "$run" </dev/null | tar -xof - -C "$partial"
mv -- "$partial" "$destination"
echo "fetched; before you give the machine back: elastic-gpt snapshots $(quoted "$destination")--verify"
