# shellcheck shell=bash
# What run_all.sh needs around its chain. Written for bash 3.2, which macOS ships.

refuse() { echo "error: $1" >&2; exit 2; }
usage() { sed -n '2,/^set /s/^# \{0,1\}//p' "$HERE/run_all.sh"; }

# sort_flags DATASET FLAG...: puts each flag, with the values after it, into the array of the stages that take it.
sort_flags() {
  local word group='' per_fold=no
  [ $# -gt 0 ] || { usage; exit 1; }
  for word; do [ "$word" != --help ] && [ "$word" != -h ] || { usage; exit 0; }; done
  case $1 in -*) refuse "name the data set first, as in: bash run_all.sh demo" ;; esac
  data=(--dataset "$1") tune=yes figures=(--figures)
  download=() folds=() seeds=() search=() config=() recipe=() bank=() adaptation=() precision=() launch=()
  reference=() report=()
  shift
  case " $* " in
    *" --preset"[\ =]"probe "* | *" --preset"[\ =]"dino "*)
      METHODS=("${FROZEN_METHODS[@]}") MODES=("${FROZEN_MODES[@]}") BASELINE_MODES=() ;;
  esac
  for word; do
    case ${word%%=*} in
      --no-tune) tune=no group=''; continue ;;
      --no-figures) figures=() report+=(--no-figures) group=''; continue ;;
      --paper-tables) report+=(--paper-tables) group=''; continue ;;
      --figures) group=''; continue ;;
      --data-root | --out) group=data ;;
      --from | --sha256 | --lists) group=download ;;
      --preset | --test-domain | --source-domain | --device) group=folds ;;
      --exclude) group=exclude ;;
      --method) group=methods METHODS=(); word=${word#--method}; word=${word#=} ;;
      --mode) group=modes MODES=() BASELINE_MODES=(); word=${word#--mode}; word=${word#=} ;;
      --seed) group=seeds ;;
      --per-fold) group=search per_fold=yes ;;
      --trials | --trial-epochs) group=search ;;
      --config) group=config tune=no ;;
      --epochs | --image-size | --batch-size | --lr | --backbone | --weights | --set | --compile) group=recipe ;;
      --intensity) group=recipe ;;
      --estimator | --mixed-source) group=bank ;;
      --strength | --patch-ratio | --class-shares) group=adaptation ;;
      --precision) group=precision ;;
      --overwrite | --gpus | --slurm*) group=launch ;;
      --reference) group=reference ;;
      --*) group='' ;;
    esac
    case $group in
      data) data+=("$word") ;;
      download) download+=("$word") ;;
      exclude) download+=("$word") folds+=("$word") ;;
      folds) folds+=("$word") ;;
      methods) METHODS+=(${word:+"$word"}) ;;
      modes) MODES+=(${word:+"$word"}) ;;
      seeds) seeds+=("$word") ;;
      search) search+=("$word") ;;
      config) config+=("$word") ;;
      recipe) recipe+=("$word") ;;
      bank) bank+=("$word") ;;
      adaptation) adaptation+=("$word") ;;
      precision) precision+=("$word") ;;
      launch) launch+=("$word") ;;
      reference) reference+=("$word") ;;
      *) refuse "run_all.sh does not know $word. See: bash run_all.sh --help" ;;
    esac
  done
  [ $tune = yes ] || [ ${#search[@]} -eq 0 ] || refuse "${search[0]} needs tuning. Drop it."
  given_config=("${config[@]}")
  if [ $tune = yes ]; then
    if [ $per_fold = yes ]; then config=(--config tuned-per-fold); else config=(--config tuned); fi
  fi
}

# An installed copy has its packages, and `styledg run-all` sets PYTHON.
find_python() {
  if [ -f "$HERE/environment.sh" ]; then source "$HERE/environment.sh"; use_python "$HERE/requirements.txt"; fi
}

# Stops at a flag that any stage would refuse. Fixes the preset, so that each stage gets the same whatever its machine.
check_plan() {
  local plan modes=("${MODES[@]}")
  case " ${METHODS[*]} " in *" baseline "*) modes+=("${BASELINE_MODES[@]}") ;; esac
  plan=$("$PYTHON" "$HERE/train.py" --plan "${data[@]}" "${folds[@]}" --method "${METHODS[@]}" "${seeds[@]}" \
    "${given_config[@]}" "${recipe[@]}" "${launch[@]}" \
    --mode "${modes[@]}" "${bank[@]}" "${adaptation[@]}" "${precision[@]}" "${reference[@]}")
  echo "$plan"
  read -r _ preset _ <<<"$plan"
  folds+=(--preset "$preset")
  case $plan in *" folds (none) "* | *" folds (none@from="*) held_out=no ;; *) held_out=yes ;; esac
}

nothing_to_score() {
  echo
  echo "No domain is held out, so there is nothing to score. For new images, give predict.py a run folder above as --run."
  exit 0
}

stage() { echo; echo "== $1"; "$PYTHON" "$HERE/$1.py" "${data[@]}" "${@:2}"; }
