# m2gi BIDS_DIR OUTPUT_DIR group --plugin plugin.yml --nprocs 1 --mem-mb 3800
# --nprocs and --mem-mb then describe one job: keep them in step with sbatch_args.
plugin: SLURM
plugin_args:
  sbatch_args: --cpus-per-task=1 --mem=3800M --time=4:00:00
  max_jobs: 50
