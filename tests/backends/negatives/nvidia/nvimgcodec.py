"""Its presence turns decoding on the GPU on."""
