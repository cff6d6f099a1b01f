# One run: stabgap fit --config config.yaml
model:
  class_path: project.Digits
data:
  class_path: project.TurnedDigits
trainer:
  max_epochs: 2
  reload_dataloaders_every_n_epochs: 1
eval:
  num_samples: 1000
