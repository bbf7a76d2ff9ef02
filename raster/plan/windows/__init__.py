"""Folds over a window that slides: depthwise convolutions and pooling, and on the CPU every convolution."""
