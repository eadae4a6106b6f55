# For clients that reload their roots only once a day, and for an API server with little to spare.
ca:
  overlap: 48h
  rotationRate: 10
