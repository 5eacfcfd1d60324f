#!/usr/bin/env bash
# Start gprm on every worker, detached, with --distributed added. The same command resumes.
# A recipe's path is relative to the root of the checkout.
# gprm gets GPRM_*, LIBTPU_INIT_ARGS and JAX's cache variables from this environment, but no key
# that --env does not name. Compiled programs are kept in .compiled under --out.
#
# Usage: launch.sh NAME --zone ZONE [OPTION ...] -- JOB
#   JOB                 run|sft|dpo|grpo RECIPE [KEY=VALUE ...] --out gs://BUCKET/RUN
#                       or doctor [--out gs://BUCKET/CHECK] [--model MODEL]
#   --env NAME=VALUE    one more variable for gprm; may be repeated
#   --env NAME          the same, with the value it has here: use this for secrets
#   --no-default-flags  add no libtpu flags to LIBTPU_INIT_ARGS

# shellcheck source-path=SCRIPTDIR source=common.sh
. "$(dirname -- "$0")/common.sh"
# shellcheck source-path=SCRIPTDIR source=settings.sh
. "$here/settings.sh"
parse "--env --no-default-flags $routes --" "$@"

# Each worker has a lock too. Asking first keeps a job from starting on only the free ones.
states=$(worker_states) || fail "Could not reach every worker."
if grep -qE ' (running|installing)$' <<<"$states"; then
  fail "$name is busy, so nothing was started. See status.sh and stop.sh."
fi
make_scratch
write_settings "$scratch/settings"
send "$scratch/settings" ||
  fail "Could not copy the settings to every worker. Has setup.sh run?"
on_workers start "$job_key" "$(date +%s)-$$" "${job[@]}" --distributed ||
  fail "Could not start on every worker. See status.sh."
[ -n "$dry_run" ] ||
  say "Started. Follow it with: $(quote "$here/logs.sh" "${slice[@]}" ${route:+"$route"})"
