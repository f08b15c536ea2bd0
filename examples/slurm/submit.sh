#!/usr/bin/env bash
# One array task for each subject, and the group level when they have all ended.
#
#   submit.sh BIDS_DIR OUTPUT_DIR [m2gi options]
#
# M2GI is the command, as in "apptainer run --cleanenv -B /project m2gi.sif". PARTICIPANT and GROUP are sbatch's options.
set -euo pipefail

if [ "${1:-}" = --task ]; then # inside a job
  level=$2 subjects=$3 bids=$4 out=$5
  shift 5
  [ "$level" = group ] || set -- "$@" --participant-label "$(sed -n "${SLURM_ARRAY_TASK_ID}p" "$subjects")"
  # --cleanenv hides the allocation from the container, so it is passed on.
  exec ${M2GI:-m2gi} "$bids" "$out" "$level" "$@" \
    --nprocs "${SLURM_CPUS_PER_TASK:-1}" ${SLURM_MEM_PER_NODE:+--mem-mb "$SLURM_MEM_PER_NODE"}
fi

bids=$(realpath "$1") out=$(realpath -m "$2")
shift 2
mkdir -p "$out/logs/slurm"
subjects=$(mktemp "$out/logs/slurm/subjects-XXXXXX.txt")
find -L "$bids" -mindepth 1 -maxdepth 1 -type d -name 'sub-*' -printf '%f\n' | sort >"$subjects"
read -ra participant <<<"${PARTICIPANT:---cpus-per-task=2 --mem=4G --time=1:00:00}"
read -ra group <<<"${GROUP:---cpus-per-task=8 --mem=16G --time=8:00:00}"

array=$(sbatch --parsable --job-name=m2gi --array="1-$(wc -l <"$subjects")" --output="$out/logs/slurm/%A_%a.log" \
  "${participant[@]}" "$0" --task participant "$subjects" "$bids" "$out" "$@")
# afterany: a subject who fails does not hold up the study, and the group level names them.
sbatch --parsable --job-name=m2gi-group --dependency="afterany:${array%%;*}" --output="$out/logs/slurm/%j.log" \
  "${group[@]}" "$0" --task group "$subjects" "$bids" "$out" "$@"
