"""Recurrent layers on a GPU: `ops` launches what `kernels` holds."""
