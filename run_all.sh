#!/usr/bin/env bash
# The whole experiment: data, tuning, training, style banks, evaluation, report.
#
#   bash run_all.sh demo
#   bash run_all.sh PACS --no-tune --seed 42 7 0
#   bash run_all.sh my/folder --preset thesis --gpus
#
# It passes on the flags for selection, recipe, search and launch; --no-tune trains with the preset's values.
# Finished jobs are skipped, so the same command goes on after an interruption.
set -eo pipefail

METHODS=(baseline mixstyle enin)  # rivals: dsu padain mixup
MODES=(plain single_0 single_1 selective_0_1 hoper hoper_unfiltered t3a single_1+hoper auto)  # rivals: tent bn nearest
BASELINE_MODES=(all)  # the thesis's eleven, for the baseline only

HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
case "$1 $* " in -*|"  "|*" --help "*) sed -n '2,9s/^# \{0,1\}//p' "$HERE/run_all.sh"; [ $# -gt 0 ]; exit ;; esac
data=(--dataset "$1") config=(--config tuned) tune=yes group=
folds=() seeds=() search=() recipe=() inference=() launch=() figures=(--figures) report=()
shift

for word; do
  case ${word%%=*} in
    --no-tune) tune=no config=() group=; continue ;;
    --no-figures) figures=() report=(--no-figures) group=; continue ;;
    --per-fold) group=search; [ $tune = no ] || config=(--config tuned-per-fold) ;;
    --config) group=config tune=no config=() ;;
    --trials|--trial-epochs) group=search ;;
    --data-root|--out) group=data ;;
    --preset|--test-domain|--device) group=folds ;;
    --method) group=methods METHODS=(); word=${word#--method}; word=${word#=} ;;
    --mode) group=modes MODES=() BASELINE_MODES=(); word=${word#--mode}; word=${word#=} ;;
    --seed) group=seeds ;;
    --epochs|--image-size|--batch-size|--lr|--backbone|--weights|--set|--compile) group=recipe ;;
    --precision) group=inference ;;
    --overwrite|--gpus|--slurm*) group=launch ;;
    --*) group= ;;
  esac
  case $group in
    "") echo "error: run_all.sh does not know $word. See: bash run_all.sh --help" >&2; exit 2 ;;
    methods) METHODS+=(${word:+"$word"}) ;;
    modes) MODES+=(${word:+"$word"}) ;;
    *) eval "$group+=(\"\$word\")" ;;
  esac
done
if [ $tune = no ] && [ ${#search[@]} -gt 0 ]; then echo "error: ${search[0]} needs tuning. Drop it." >&2; exit 2; fi

# An installed copy has its packages, and `styledg run-all` sets PYTHON.
if [ -f "$HERE/environment.sh" ]; then source "$HERE/environment.sh"; use_python "$HERE/requirements.txt"; fi
stage() { echo; echo "== $1"; "$PYTHON" "$HERE/$1.py" "${data[@]}" "${@:2}"; }

runs=(--method "${METHODS[@]}" "${seeds[@]}")
plan=$("$PYTHON" "$HERE/train.py" --plan "${data[@]}" "${folds[@]}" "${runs[@]}" "${recipe[@]}" "${launch[@]}")
echo "$plan"
read -r _ preset _ <<<"$plan"  # every stage gets the same one, whatever machine it sees
folds+=(--preset "$preset")

stage download
[ $tune = no ] || stage tune "${folds[@]}" "${search[@]}" "${recipe[@]}" "${launch[@]}"
stage train "${folds[@]}" "${runs[@]}" "${config[@]}" "${recipe[@]}" "${launch[@]}"
stage extract_stats "${folds[@]}" "${runs[@]}" "${inference[@]}" "${launch[@]}"
for method in "${METHODS[@]}"; do
  modes=("${MODES[@]}")
  [ "$method" != baseline ] || modes+=("${BASELINE_MODES[@]}")
  stage tta "${folds[@]}" --method "$method" "${seeds[@]}" --mode "${modes[@]}" "${figures[@]}" "${inference[@]}" "${launch[@]}"
done
stage analyze --preset "$preset" "${report[@]}"
