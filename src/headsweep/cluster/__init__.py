"""Client-side cluster support: setup, SSH tunnels, and submission of a sweep as a Ray or Slurm job."""
