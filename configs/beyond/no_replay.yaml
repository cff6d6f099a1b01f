# Each task trains alone, so the drop is forgetting and does not recover.
data:
  replay: none
