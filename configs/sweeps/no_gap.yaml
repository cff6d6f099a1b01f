# no_gap.yaml on seeds that it was not tuned on, with each ingredient left out, and on streams that it was not made for.
base: ../no_gap.yaml
rank_by: objective
seeds: [100, 101, 102]
parts:
  recipe:
    seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109]
    compare:
      no_gap.yaml: {}
  ingredients:
    seeds: [100, 101, 102, 103, 104]
    compare:
      No anchoring: {model.method.init_args.strength: 0}
      No label smoothing: {model.method.init_args.label_smoothing: 0}
      Constant LR: {model.lr_scheduler: null}
      Adam for SOAP:
        model.optimizer:
          - {class_path: torch.optim.AdamW, init_args: {lr: 0.0025, betas: [0.85, 0.98], weight_decay: 0.1}}
      Plain SGD: {base: ../constant.yaml}
  permuted:
    set: {data.task_type: permuted}
    compare: &beside_the_baseline
      no_gap.yaml: {}
      Plain SGD: {base: ../constant.yaml}
  fashion_mnist:
    set: {data.dataset: fashion_mnist}
    compare: *beside_the_baseline
  small_cnn:
    set: {model.network: stabgap_pl.SmallCNN, eval.num_samples: 1000}
    compare: *beside_the_baseline
