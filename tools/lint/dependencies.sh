#!/usr/bin/env bash
# Checks that dependencies run one way:
#   tools, tests, python, integrations -> //:moe -> routers | experts | formats | backends | transports -> moe/
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

status=0
for folder in moe routers experts formats backends transports; do
  [[ -d $folder ]] || continue
  allowed="//$folder/... + //moe/... + //tools/build/..."
  wrong=$(./bazelw query --noimplicit_deps --ui_event_filters=-info --noshow_progress \
    "deps(//$folder/..., 1) intersect //... except ($allowed)")
  if [[ -n $wrong ]]; then
    echo "$folder/ must not depend on:" $wrong >&2
    status=1
  fi
done
exit $status
