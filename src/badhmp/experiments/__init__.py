"""Jobs that train models and score defences, their records, and the executors that run them."""
