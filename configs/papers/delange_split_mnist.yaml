# Experience replay on Split-MNIST, as in the code of De Lange, van de Ven and Tuytelaars (ICLR 2023).
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      lr: 0.01
      momentum: 0.9
  method:
    class_path: stabgap_pl.methods.ER
    init_args:
      new_weight: 0.3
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
eval:
  num_samples: 1000
  resample: true
