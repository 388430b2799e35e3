#!/usr/bin/env bash
# ./run.sh                       the demo, `score`
# ./run.sh NAME [key=value ...]  train an experiment of config.json, then predict and score it
# ./run.sh setup                 only install, into .venv
# ./run.sh test [pytest args]    install the test tools too, and run the tests
#
# PYTHON=/path/to/python uses that environment as it is, and installs nothing.
# NPROC sets the number of ranks; the default is one for each GPU, or one for all the CPU's cores.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

# Installs a requirements file into .venv, unless it is there and unchanged.
install() {
  [[ -z ${PYTHON:-} ]] || return 0
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  if ! cmp -s "$1" ".venv/$1"; then
    .venv/bin/python -m pip install --disable-pip-version-check -r "$1"
    cp "$1" ".venv/$1"
  fi
}

name=${1:-score}
shift || true
case $name in
  -h | --help) sed -n '2,8s/^# \{0,1\}//p' run.sh && exit ;;
esac
python=${PYTHON:-$PWD/.venv/bin/python}
install requirements.txt
case $name in
  setup) exit ;;
  test) install requirements-dev.txt && exec "$python" -m pytest "$@" ;;
esac

# Resolve the settings as the script will, so that a mistake in them stops us here.
plan=$(
  "$python" - --experiment "$name" "$@" <<'PYTHON'
import importlib, json, pathlib, sys, torch, common

with common.exit_on_bad_input():
    experiment = common.read_config(pathlib.Path("config.json")).get(sys.argv[2], {})
    script = experiment.get("script", "train_score.py")
    common.require(pathlib.Path(script).is_file(), f"config.json names {script}, which is not here")
    sys.argv[0] = script
    settings = importlib.import_module(pathlib.Path(script).stem).Settings
    _, cfg = common.parse_command_line(settings, script, None)
gpus = 0 if cfg.device == "cpu" else torch.cuda.device_count()
print(script, cfg.run_dir, cfg.steps, sep="\n")
print(cfg.output or f"{cfg.run_dir}/prediction.npy", cfg.members or 4, sep="\n")
print(min(gpus, cfg.batch_size) or 1, int("data/demo/" in json.dumps(cfg.train_data)), sep="\n")
print(int(cfg.valid_data is not None), int(all(cfg.wraps)), sep="\n")
PYTHON
)
IFS=$'\n' read -rd '' script run_dir steps output members ranks demo scored periodic <<<"$plan" || true

launch() {
  "$python" -m torch.distributed.run --standalone --local-addr=127.0.0.1 \
    --nproc_per_node="${NPROC:-$ranks}" --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    "$script" --experiment "$name" "$@"
}

if ((demo)) && [[ ! -f data/demo/rain/valid.npy ]]; then # the last file that it writes
  "$python" tools/demo_data.py
fi
launch train "$@"
"$python" -c 'import sys, torch; sys.exit(torch.load(sys.argv[1], "cpu")["step"] < int(sys.argv[2]))' \
  "$run_dir/checkpoint.pt" "$steps" || exit 0 # stopped early, and has said so
if ((!scored)); then
  echo "With no valid_data there is nothing to score. Next: python $script predict --help"
  exit
fi

"$python" tools/holdout.py "$run_dir"
launch predict "$@" "input=$run_dir/input.npy" "members=$members"
evaluate=(tools/evaluate.py --truth "$run_dir/truth.npy" --pred "$output" --run "$run_dir")
((!periodic)) || evaluate+=(--periodic)
"$python" "${evaluate[@]}" --input "$run_dir/input.npy" \
  --json "$run_dir/scores.json" --plot "$run_dir/report.png"
