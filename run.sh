#!/usr/bin/env bash
# ./run.sh                            the demo, `score`
# ./run.sh NAME [key=value ...]       train an experiment of config.json, then predict and score it
# ./run.sh NAME predict [key=value]   only predict
# sbatch run.sh NAME ...              either, on each node, requeueing itself until it is done
# ./run.sh setup                      only install, into .venv
# ./run.sh test [pytest args]         install the test tools too, and run the tests
#
# PYTHON=/path/to/python uses that environment as it is, and installs nothing.
# NPROC sets the ranks on a node; the default is one for each GPU, or one for all the CPU's cores.

#SBATCH --job-name=field-emulators
#SBATCH --ntasks-per-node=1
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

here=$(dirname "${BASH_SOURCE[0]}")
if [[ ! -f $here/common.py && -n ${SLURM_JOB_ID:-} ]]; then # sbatch runs a copy from its spool
  here=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
  here=$(dirname "${here%%.sh *}")
fi
cd "$here"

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
  -h | --help) sed -n '2,10s/^# \{0,1\}//p' run.sh && exit ;;
esac
python=${PYTHON:-$PWD/.venv/bin/python}
install requirements.txt
case $name in
  setup) exit ;;
  test) install requirements-dev.txt && exec "$python" -m pytest "$@" ;;
esac

batch_job= # set under sbatch and salloc, but not inside a step that the user has launched
[[ -n ${SLURM_STEP_ID:-} ]] || batch_job=${SLURM_JOB_ID:-}

# What the script will do with these arguments. The fields end with NUL, so any name stays one field.
read_plan() {
  local field launcher=()
  # Inside salloc this shell may be on a login node, which has other GPUs than the job.
  [[ -z $batch_job || -n ${SLURMD_NODENAME:-} ]] || launcher=(srun --nodes=1 --ntasks=1)
  for field in script run_dir output members ranks demo scored unpaired stepped scoring; do
    IFS= read -rd '' "${field?}" || exit 2
  done < <(${launcher[@]+"${launcher[@]}"} "$python" tools/plan.py "$name" "$@")
}
declare script run_dir output members ranks demo scored unpaired stepped scoring
read_plan "$@"

torchrun=("$python" -m torch.distributed.run "--nproc_per_node=${NPROC:-$ranks}"
  "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")
if [[ -n $batch_job ]]; then
  first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
  first=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110} # time to save
  # torchrun and Gloo go by host names, which may be of another network card than NodeAddr, or of
  # none. So each node is told its own address and card, and whether it hosts the rendezvous.
  # shellcheck disable=SC2016
  on_node='read -r address card < <("$2" tools/address.py "$1") || exit 2
    shift
    export PET_LOCAL_ADDR=${PET_LOCAL_ADDR:-$address} GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$card}
    PET_RDZV_CONF=is_host=$((SLURM_NODEID == 0))${PET_RDZV_CONF:+,$PET_RDZV_CONF} exec "$@"'
  torchrun=(srun "--ntasks=$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}
    bash -c "$on_node" node "$first" "${torchrun[@]}"
    "--nnodes=$SLURM_JOB_NUM_NODES" --rdzv-backend=c10d "--rdzv-id=$batch_job"
    "--rdzv-endpoint=$first:$((20000 + batch_job % 10000))")
else
  torchrun+=(--standalone --local-addr=127.0.0.1)
fi

requeue() {
  echo "$1: requeueing job $batch_job."
  scontrol requeue "$batch_job"
  exit
}

# Runs the script, and returns only if it finished. torchrun exits with 1 after a signal and after
# a crash alike, but only a clean stop leaves the file $1.
launch() {
  local marker=$1 status=0 cause
  shift
  rm -f -- "$marker"
  "${torchrun[@]}" "$script" "--experiment=$name" "$@" || status=$?
  if [[ -f $marker ]]; then
    cause=$(<"$marker")
    [[ -z $batch_job || $cause == SIGTERM || $cause == SIGINT ]] || requeue "Stopped by $cause"
    exit 0
  fi
  ((status == 0)) || exit "$status"
}

if ((demo == 1)) && [[ ! -f data/demo/sensors/valid_c.npy ]]; then # the last file that it writes
  "$python" tools/demo_data.py
elif ((demo == 3)) && [[ ! -f data/demo/cosmo/valid_redshift_density.npy ]]; then
  "$python" tools/demo_data.py cosmo
elif ((demo == 2)) && [[ ! -f data/demo/cosmologies/valid_parameters.npy ]]; then
  "$python" tools/demo_data.py cosmologies
fi

if [[ ${1:-} == predict ]]; then
  launch "$output.stopped" "$@"
  exit
fi
launch "$run_dir/stopped" train "$@"
if ((!scored)); then
  echo "With no valid_data there is nothing to score. Next: python $script predict --help"
  exit
fi

((!stepped)) || exec "$python" tools/leads.py "$run_dir"

if ! "$python" tools/holdout.py "$run_dir"; then
  ((unpaired)) || exit 2 # two sensors need not have a truth to score by
  echo "The run is finished. Next: python $script predict --help"
  exit
fi
if [[ -n $batch_job ]]; then # SLURM's signal reaches only a launch that is running
  end=$(scontrol show job "$batch_job" | sed -n 's/.* EndTime=\([0-9][^ ]*\).*/\1/p')
  left=$(($(date -d "${end:-next year}" +%s) - $(date +%s)))
  ((left > 180 || left > SECONDS)) || requeue "Too little time is left to predict"
fi
[[ $members != 1 ]] || read_plan "$@" # training has decided whether the model has noise
given=("input=$run_dir/input.npy" "members=$members")
[[ ! -f $run_dir/parameters.npy ]] || given+=("parameters=$run_dir/parameters.npy")
launch "$output.stopped" predict "$@" "${given[@]}"
read -ra options <<<"$scoring"
"$python" tools/evaluate.py --truth "$run_dir/truth.npy" --pred "$output" --run "$run_dir" \
  --input "$run_dir/input.npy" --json "$run_dir/scores.json" --plot "$run_dir/report.png" \
  "${options[@]}"
