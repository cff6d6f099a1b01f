# The thesis's schedules, the six baselines, averaging and no_gap.yaml, on two streams. Each row tries three values on
# held-out training images, and the best one runs five times. A row of yours under `compare` joins both streams.
seeds: 5
rank_by: objective
tuning:
  seeds: 1
  set: {eval.dense_steps: 50, eval.every_n_steps: 10}
compare:
  Cyclic LR: {base: ../cyclic.yaml, model.lr_scheduler.init_args.max_lr: [0.2, 0.4, 0.8]}
  Plateau LR: {base: ../plateau.yaml, model.lr_scheduler.init_args.max_lr: [0.2, 0.4, 0.9]}
  ER: {model.method: ER, model.method.init_args.new_weight: [0.1, 0.3, 0.5]}
  DER++: {model.method: DERpp, model.method.init_args.alpha: [0.03, 0.1, 0.3]}
  LwF: {model.method: LwF, model.method.init_args.strength: [0.3, 1, 3]}
  EWC: {model.method: EWC, model.method.init_args.strength: [1, 10, 100]}
  no_gap.yaml: {base: ../no_gap.yaml, model.method.init_args.strength: [0.5, 1.5, 4.5]}
parts:
  rotated:
    base: ../constant.yaml
    compare:
      Constant LR: {model.optimizer.init_args.lr: [0.1, 0.2, 0.4]}
      A-GEM: {model.method: AGEM, model.optimizer.init_args.lr: [0.05, 0.1, 0.2]}
      ER-ACE: {model.method: ERACE, model.optimizer.init_args.lr: [0.05, 0.1, 0.2]}
      Averaging: {base: ../ema.yaml, model.optimizer.init_args.lr: [0.1, 0.2, 0.31]}
  split_mnist:
    base: ../papers/delange_split_mnist.yaml
    set:  # that config's stream, also for the rows with a base of their own, but with fixed test images
      data:
        task_type: class_split
        num_tasks: 5
        epochs_per_task: 10
        normalize: true
        batch_size: 256
        replay: buffer
        replay_ratio: 1
        buffer_type: class_balanced
        buffer_size: 2000
      eval: {num_samples: 1000, resample: false}
    compare:
      Constant LR: {base: ../constant.yaml, model.optimizer.init_args.lr: [0.02, 0.05, 0.2]}
      A-GEM: {model.method: AGEM, model.optimizer.init_args.lr: [0.001, 0.003, 0.01]}
      ER-ACE: {model.method: ERACE, model.optimizer.init_args.lr: [0.003, 0.01, 0.03]}
      Averaging: {base: ../ema.yaml, model.optimizer.init_args.lr: [0.01, 0.03, 0.1]}
