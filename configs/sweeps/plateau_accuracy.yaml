# The thesis's other reading of its plateau schedule: the LR rises whenever the current task's test accuracy stalls.
base: ../plateau.yaml
seeds: 20
set:
  eval.resample: true
  model.monitor: accuracy/current_task
  model.lr_scheduler.init_args.mode: max
