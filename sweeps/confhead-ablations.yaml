# The confhead authors' runs, each of which changes one thing from the published run. It takes two passes an epoch.
# Their 18th clips the labels at 50 m, so its scores don't compare: --set data.max_depth=50 on confhead-run1.yaml.
# headsweep run sweeps/confhead-ablations.yaml --set data=PATH/TO/CACHE
name: confhead-ablations
trainer: confhead
data: nuscenes-cache
method: list
resources: {groups: 1, pack: 17}
start_with:
  - {}
  - {weights_seed: 1}
  - {weights_seed: 2}  # in place of their repeat, which would give the same numbers here
  - {inputs: [features, depth, temporal]}
  - {inputs: [features, depth, radar]}
  - {inputs: [features, temporal, radar]}
  - {inputs: [depth, temporal, radar]}
  - {inputs: [features]}
  - {inputs: [temporal]}
  - {inputs: [depth]}
  - {radar_align: lidar}
  - {radar_radius: 0}
  - {radar_radius: 2}
  - {radar_max_sweeps: 1}
  - {tau: 0.05}
  - {tau: 0.2}
  - {samples_per_epoch: 38000}
