"""Training a network by gradient descent: its batches, and the trainer that takes a step on each."""
