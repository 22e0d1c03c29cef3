"""The fast path: a frozen low-precision copy to attack, CUDA graphs, batched augmentation."""
