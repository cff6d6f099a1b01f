# Earlier tasks are replayed from 1,000 stored images.
data:
  replay: buffer
  buffer_size: 1000
