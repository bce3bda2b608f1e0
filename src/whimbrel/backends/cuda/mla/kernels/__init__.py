"""The kernels of multi-head latent attention."""
