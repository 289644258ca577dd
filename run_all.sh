#!/usr/bin/env bash
# The whole experiment: data, tuning, training, style banks, evaluation, report.
#
#   bash run_all.sh demo
#   bash run_all.sh PACS --no-tune --seed 42 7 0
#   bash run_all.sh my/folder --preset thesis --gpus
#
# Each flag goes to the stages that take it; --no-tune trains with the preset's values.
# Finished jobs are skipped, so the same command goes on after an interruption.
set -eo pipefail

METHODS=(baseline mixstyle enin)  # rivals: dsu padain mixup
MODES=(plain single_0 single_1 selective_0_1 hoper hoper_unfiltered t3a single_1+hoper auto)  # rivals: tent bn nearest
BASELINE_MODES=(all)  # the thesis's eleven, for the baseline only
# For the presets probe and dino, whose frozen stages are cached: restyling would run them again for every source.
FROZEN_METHODS=(baseline)
FROZEN_MODES=(plain t3a auto)

HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$HERE/plumbing/chain.sh"
sort_flags "$@"
find_python
check_plan

stage download "${download[@]}"
[ "$tune" = no ] || stage tune "${folds[@]}" "${search[@]}" "${recipe[@]}" "${launch[@]}"
stage train "${folds[@]}" --method "${METHODS[@]}" "${seeds[@]}" "${config[@]}" "${recipe[@]}" "${launch[@]}"
stage extract_stats "${folds[@]}" --method "${METHODS[@]}" "${seeds[@]}" "${bank[@]}" "${precision[@]}" "${launch[@]}"
[ "$held_out" = yes ] || nothing_to_score
for method in "${METHODS[@]}"; do
  modes=("${MODES[@]}")
  [ "$method" != baseline ] || modes+=("${BASELINE_MODES[@]}")
  stage tta "${folds[@]}" --method "$method" "${seeds[@]}" --mode "${modes[@]}" "${adaptation[@]}" "${figures[@]}" \
    "${precision[@]}" "${launch[@]}"
done
stage analyze --preset "$preset" "${reference[@]}" "${report[@]}"
