#!/usr/bin/env bash
# Real MPI processes on this machine: the C++ cases, and moe_mpi as a user runs it.
set -euo pipefail
moe=$(realpath "$1")
moe_mpi=$(realpath "$2")
cases=$(realpath "$3")
mpich=$(dirname "$(realpath "$4")")
cd "$TEST_TMPDIR"
export UCX_TLS=self,sm UCX_MEM_EVENTS=no # Hooking the allocator takes 0.4 s a process.

fail() {
  echo "line ${BASH_LINENO[-2]}: $*" >&2
  cat out err >&2
  exit 1
}

# The launcher of a cluster, kept to this machine.
mpiexec() { "$mpich/mpiexec" -launcher fork -hosts 127.0.0.1 -iface lo "$@"; }

# expect STATUS TEXT COMMAND...: it exits with STATUS, and its output or its one line of error has TEXT.
expect() {
  local status=0
  "${@:3}" >out 2>err || status=$?
  [[ $status == "$1" ]] || fail "exit status $status, not $1"
  [[ $(wc -l <err) == $((status > 0)) ]] || fail "wrong number of lines on stderr"
  [[ $(cat out err | grep -cF -- "$2") == 1 ]] || fail "not one \"$2\""
}

same() { cmp "$1" "$2" || fail "$1 and $2 differ"; }
loss() { grep -oE "Held-out loss [0-9]+\.[0-9]{3}" out; }

mpiexec -n 4 "$cases" --gtest_brief=1 >out 2>err || fail "the cases failed"
[[ $(grep -cE "PASSED.* [1-9][0-9]* tests" out) == 4 ]] || fail "not every rank passed"

# run writes the file of one process, gradients included, even if the router looks at the whole batch.
echo '{"d_model": 24, "router": {"top_k": 3, "capacity": 3}, "experts": {"count": 7, "hidden": 13},
       "shared_experts": {"count": 1}}' >layer.json
expect 0 Wrote "$moe" run --config layer.json --output seeded
header='{"input":{"dtype":"F32","shape":[8,24],"data_offsets":[0,768]},"grad_output":{"dtype":"F32","shape":[8,24],"data_offsets":[768,1536]}}'
{ printf '\x90\0\0\0\0\0\0\0%-144s' "$header" && tail -c 1536 seeded; } >input
run=(run --config layer.json --input input)
expect 0 Wrote "$moe" "${run[@]}" --output one
grep -qa grad.router one || fail "no gradients"
for ranks in 1 2 3 4; do
  expect 0 "ranks: $ranks;" "$moe_mpi" -n $ranks "${run[@]}" --output many
  same one many
done
expect 0 "ranks: 3;" mpiexec -n 3 "$moe_mpi" --place-by seeded "${run[@]}" --output placed
same one placed

# A run goes on with other numbers of ranks, one of them with no sequence, and ends where one process does.
seq 3000 >text
train=(train --text text --batch 3 --balance-loss 0.01)
expect 0 Saved "$moe" "${train[@]}" --steps 12 --save whole
expected=$(loss)
expect 0 Saved "$moe_mpi" -n 4 "${train[@]}" --steps 4 --save part
expect 0 "5 to 8" "$moe" train --resume part --steps 8
expect 0 "9 to 12" mpiexec -n 2 "$moe_mpi" --place-by part train --resume part --steps 12
[[ $(loss) == "$expected" ]] || fail "one process reached: $expected"

# Each of a token's two experts is on a rank of its own: a row there and back, and one ticket.
echo '{"d_model": 24, "router": {"top_k": 2}, "experts": {"count": 2, "hidden": 8}}' >pair.json
expect 0 '"sent_bytes_per_token":204' mpiexec -n 2 "$moe_mpi" bench --config pair.json --tokens 5 --seconds 0 --json

# Mistakes on one rank or on all give one message.
mkdir here there empty
cp layer.json here/
sed s/13/16/ layer.json >there/layer.json
in_folders() { mpiexec -n 1 -wdir "$PWD/$1" "$moe_mpi" "${@:3}" : -n 1 -wdir "$PWD/$2" "$moe_mpi" "${@:3}"; }
expect 1 "differ in the config's experts" in_folders here there run --config layer.json
expect 1 "rank 1: layer.json: cannot read" in_folders here empty run --config layer.json
expect 1 "differ in their arguments" mpiexec -n 1 "$moe_mpi" run : -n 1 "$moe_mpi" bench
expect 1 "rank 0: absent" mpiexec -n 2 "$moe_mpi" run --input absent
expect 1 "2 experts among 3 ranks" mpiexec -n 3 "$moe_mpi" run --config pair.json
expect 1 "part was not touched" mpiexec -n 2 "$moe_mpi" train --resume part --steps 20 --learning-rate 1e30
expect 2 'did you mean "--config"' "$moe_mpi" -n 2 run --confg layer.json
expect 1 "finds no other rank" env OMPI_COMM_WORLD_SIZE=2 "$moe_mpi" run
expect 2 '-n is 0' "$moe_mpi" -n 0 run
expect 2 'unknown command "quantize"' "$moe_mpi" -n 2 quantize
expect 0 Usage "$moe_mpi" --help

# disturb SIGNAL WHOM TEXT OPTION...: a job that saves at every step ends with TEXT, and can be resumed.
disturb() {
  rm -f saved
  set -m # Or bash would make the job ignore Ctrl-C.
  "$moe_mpi" -n 2 "${@:4}" "${train[@]}" --steps 1000000000 --save saved --save-every 1 >out 2>err &
  set +m
  local job=$! launcher ranks
  until [[ -e saved ]]; do kill -0 $job && sleep 0.05 || fail "the job ended early"; done
  launcher=$(children $job)
  mapfile -t ranks < <(children "$launcher")
  if [[ $2 == all ]]; then kill "-$1" -- -$job; else kill "-$1" "${ranks[$2]}"; fi
  wait $job && fail "a disturbed job succeeded"
  grep -qF -- "$3" err || fail "no \"$3\""
  ! kill -0 "${ranks[@]}" 2>/dev/null || fail "a rank is left"
  expect 0 already "$moe" train --resume saved --steps 1
}
children() { grep -lsE "^PPid:\s+$1$" /proc/[0-9]*/status | cut -d/ -f3 || true; }
segments() { find /dev/shm -name 'mpich*' -newer text; }
disturb INT all "interrupted; saved step"
disturb KILL 0 "a rank was killed"
disturb KILL 1 "a rank was killed"
disturb STOP 1 "did not answer within 10 s" --time-limit 10
[[ -z $(segments) ]] || fail "killed jobs left $(segments)"
