#!/usr/bin/env bash
# Install the files that git tracks in this checkout on every worker. Run it again after a change.
#
# Usage: setup.sh NAME --zone ZONE [OPTION ...]
#   --archive FILE      send this .tar.gz of a checkout instead

# shellcheck source-path=SCRIPTDIR source=common.sh
. "$(dirname -- "$0")/common.sh"
parse "--archive $routes" "$@"
[[ -z $archive || -f $archive || -n $dry_run ]] || bad_usage "There is no file $archive."

make_scratch
if [ -n "$archive" ]; then
  run cp -- "$archive" "$scratch/source.tar.gz"
else
  pack "$scratch/source.tar.gz"
fi

remote "mkdir -p $remote_dir && chmod 700 $remote_dir" || fail "Could not reach every worker."
send "$scratch/source.tar.gz" "$here/worker.sh" || fail "Could not copy to every worker."
on_workers install || fail "Could not install on every worker."
