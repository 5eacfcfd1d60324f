#!/usr/bin/env bash
# Delete a slice, and the queued resource of the same name, without asking.
# End watch.sh first, or it creates the slice again.
#
# Usage: delete.sh NAME --zone ZONE [OPTION ...]

# shellcheck source-path=SCRIPTDIR source=common.sh
. "$(dirname -- "$0")/common.sh"
parse "" "$@"

found='' failed=''
remove() {
  local answer
  if answer=$(tpus "$@" 2>&1); then
    found=1
  elif [[ $answer != *NOT_FOUND* ]]; then
    say "$answer"
    failed=1
  fi
}

# Both are tried: a request left in the queue could become a slice later.
remove queued-resources delete "$name" --force
remove tpu-vm delete "$name"
[ -z "$failed" ] || fail "Could not delete $name. It may still cost money."
[ -z "$dry_run" ] || exit 0
if [ -n "$found" ]; then say "Deleted $name."; else say "There is no $name in $zone."; fi
