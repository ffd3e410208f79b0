"""Shared layers. Each recurrence has a folder with its reference, its GPU kernels and its CPU path."""
