"""Multi-head latent attention on a GPU: `ops` launches what `kernels` holds."""
