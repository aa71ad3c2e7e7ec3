#!/usr/bin/env bash
# The command's --plugin flag.
set -euxo pipefail
moe=tools/moe
plugins=tests/plugins

[[ $($moe list --plugin $plugins/flawed.so) == *"makes a chosen mistake"* ]]
[[ $($moe run --router flawed --plugin $plugins/flawed.so) == *"flawed, top_k"* ]]

# Every file counts, not only the last.
status=0
message=$($moe list --plugin $plugins/outdated.so --plugin $plugins/flawed.so 2>&1) || status=$?
[[ $status == 1 && $message == "moe: $plugins/outdated.so: it was built for interface"* ]]
