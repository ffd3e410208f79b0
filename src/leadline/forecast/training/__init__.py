"""Training a network by gradient descent: the plan, the batches, one step, and the trainer that repeats it."""
