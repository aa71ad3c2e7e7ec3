#!/usr/bin/env bash
# `moe train` and `moe compare`, as a user runs them.
set -euo pipefail
moe=$(realpath "$1")
stored=$(realpath "$2")
cd "$TEST_TMPDIR"

fail() {
  echo "line ${BASH_LINENO[-2]}: $*" >&2
  cat out err >&2
  exit 1
}

# expect STATUS TEXT ARGUMENT...: moe exits with STATUS, and its output or its one line of error has TEXT.
expect() {
  local status=0
  "$moe" "${@:3}" >out 2>err || status=$?
  [[ $status == "$1" ]] || fail "exit status $status, not $1"
  [[ $(wc -l <err) == $((status > 0)) ]] || fail "wrong number of lines on stderr"
  grep -qF -- "$2" out err || fail "no \"$2\""
}

same() { cmp "$1" "$2" || fail "$1 and $2 differ"; }

seq 5000 >text
small=(--text text --batch 2)

# Resuming gives the same bits, also when the first command is repeated with --resume.
tuned=("${small[@]}" --router noisy_top_k --weights bf16 --learning-rate 0.003 --z-loss 0.01 --seed 7)
expect 0 "Lifetime load of layer 1" train "${tuned[@]}" --steps 20 --save whole --threads 1
expect 0 "Saved part" train "${tuned[@]}" --steps 7 --save part --threads 2
expect 0 "8 to 20" train "${tuned[@]}" --steps 20 --resume part --save again
expect 0 "8 to 20" train --resume part --steps 20
same whole part
same whole again
expect 0 "at step 20 already" train --resume part
expect 0 noisy_top_k inspect whole
expect 0 "layer 1" run --model whole --layer 1

# Ctrl-C saves first, even with no --save. Job control keeps bash from making the job ignore it.
set -m
"$moe" train "${small[@]}" --steps 1000000000 >running 2>err &
until grep -qs "held-out loss" running; do sleep 0.05; done
kill -INT $!
wait $! && fail "an interrupted run succeeded"
[[ $? == 1 ]] || fail "an interrupted run must exit with 1"
set +m
saved=$(echo moe-train-*.safetensors)
steps=$((${saved//[^0-9]/} + 3))
expect 0 Saved train --resume "$saved" --steps $steps
expect 0 Saved train "${small[@]}" --steps $steps --save unbroken
same "$saved" unbroken

# Failures leave a good checkpoint alone.
expect 1 "part was not touched" train --resume part --steps 40 --learning-rate 1e30 --save-every 1
expect 1 diverged train --resume part --steps 21 --learning-rate 1e30 --clip 0
expect 1 "try a lower --learning-rate" train --resume part --steps 21 --learning-rate 1000
(ulimit -f 64 && expect 1 "File too large; part was not touched" train --resume part --steps 22)
expect 2 "cannot change the model: its layers is 2" train --resume part --steps 30 --layers 3
expect 2 "cannot change the model: its router" train --resume part --steps 30 --router hash
expect 2 "which is an input" train "${small[@]}" --save text
echo more >>text
expect 1 "has changed" train --resume part --steps 30
same whole part
expect 0 "21 to 22" train --resume part --steps 22 --text text

# Only the run that resumed a checkpoint replaces it, and training replaces nothing else.
echo notes >notes
expect 2 "whole is a training checkpoint" train "${small[@]}" --steps 1 --save whole
expect 2 "whole is a training checkpoint" train --resume part --steps 23 --save whole
expect 2 "whole is a training checkpoint" run --output whole
expect 2 "whole is a training checkpoint" quantize part --weights int8 --output whole
expect 2 "whole is a training checkpoint" compare hash --report whole
expect 2 "notes exists" train "${small[@]}" --steps 1 --save notes
same whole again
[[ $(<notes) == notes ]] || fail "notes was replaced"
expect 0 "Saved ./part" train --resume part --steps 23 --save ./part
expect 0 Saved train "${small[@]}" --steps 1 --save "$(mktemp -p .)"

# A run that gets worse without overflowing saves beside the good checkpoint, unless it recovers.
expect 0 Saved train "${small[@]}" --steps 60 --save good.run
cp good.run before
expect 1 "good.run was not touched, and good-2.run holds step 66" \
  train --resume good.run --steps 66 --learning-rate 0.5
same good.run before
expect 0 "67 to 68" train --resume good-2.run --steps 68 --learning-rate 0

# Of two runs with one name, the second is refused; and a file that appears there is left alone.
"$moe" train "${small[@]}" --steps 1000000000 --save taken >first 2>&1 &
until grep -qs "held-out loss" first; do sleep 0.05; done
ln -s . here
expect 2 "another run is saving to here/taken" train "${small[@]}" --steps 1 --save here/taken
cp before taken
kill -TERM $!
wait $! && fail "an interrupted run succeeded"
same taken before
expect 0 already train --resume taken-2 --steps 1

# Any byte of a long text counts.
seq 500000 >long
expect 0 Saved train --text long --batch 1 --steps 1 --save on_long
printf x | dd of=long bs=1 seek=2000001 conv=notrunc status=none
expect 1 "has changed" train --resume on_long --steps 2

# A checkpoint of the first release, with its built-in text.
expect 0 "6 to 7" train --resume "$stored" --steps 7 --save upgraded

# A run that does little but save is killed, again and again.
for delay in 0.0{1..9}; do
  "$moe" train --resume upgraded --steps 1000000 --save-every 1 >/dev/null &
  sleep $delay
  kill -KILL $!
  wait $! 2>/dev/null || true
  expect 0 already train --resume upgraded --steps 1
done

# A short text gets fewer steps, and its name need not be UTF-8.
head -c 1000 text >$'caf\xe9'
expect 0 "1 to 50," train --text $'caf\xe9' --save latin
grep -qaF 'caf\\\\351' latin || fail "the header holds raw bytes"
expect 0 "51 to 52," train --resume latin --steps 52

echo '{"d_model": 65536, "router": {"top_k": 1}, "experts": {"count": 8, "hidden": 65536}}' >huge.json
expect 1 "out of memory: training this model needs 329.9 TB" train --config huge.json --layers 200
echo short >tiny
expect 1 "tiny: has 6 bytes" train --text tiny
expect 1 missing train --text missing
expect 1 no/such/folder train --save no/such/folder/run
expect 1 text train --resume text
expect 1 "cannot train experts.gate_up" train --weights int8
expect 2 "--seed is -1" train --seed -1
expect 2 "--steps is 0" train --steps 0
expect 2 "--learning-rate is nan" train --learning-rate nan

quick=("${small[@]}" --steps 3 --seeds 2)
expect 0 "* expert_choice looks at later tokens in training," compare "${quick[@]}" --report page.html
grep -q "<svg" page.html || fail "the report has no chart"
echo '{"d_model": 16, "router": {"top_k": 1}, "experts": {"count": 3, "hidden": 8}}' >mine.json
expect 0 '"name":"mine.json"' compare mine.json hash "${quick[@]}" --json
[[ $(grep -c '^{.*"held_out_loss_spread":.*}$' out) == 2 ]] || fail "not one object a line"
expect 0 "2 seeds" compare hash "${quick[@]}" --seed 9223372036854775807
expect 1 diverged compare hash "${quick[@]}" --learning-rate 1e30
expect 0 "hash scale=2 learning-rate=0.02" compare hash "${quick[@]}" --set scale=1,2 --set learning-rate=0.01,0.02
[[ $(grep -c '^hash scale' out) == 4 ]] || fail "not a row for each combination"
expect 0 '"baseline":"hash"' compare quantile "${quick[@]}" --baseline hash --set momentum=0,0.5 --json
[[ $(grep -c '"difference_margin":[0-9]' out) == 2 && $(wc -l <out) == 3 ]] || fail "hash has no momentum"
expect 0 "from hash experts.count=8 is within the noise" compare hash "${quick[@]}" --baseline hash --set experts.count=8,8
expect 2 'did you mean "scale"' compare hash --set scael=1,2
expect 2 "--set top_k=99 for hash" compare hash --set top_k=1,99
expect 2 "must be KEY=A,B" compare hash --set 1,2
expect 2 'unknown baseline "hash scale=3"' compare hash --set scale=1,2 --baseline "hash scale=3"
expect 2 'did you mean "sinkhorn"' compare sinkhon
expect 1 absent.json compare absent.json
expect 2 "which is an input" compare mine.json --report mine.json
