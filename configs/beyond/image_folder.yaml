# Your own images, in images/<class>/ or in images/train/<class>/ and images/test/<class>/.
model:
  network:
    class_path: stabgap_pl.SmallCNN
data:
  dataset: images
  image_size: 32
  batch_size: 32
