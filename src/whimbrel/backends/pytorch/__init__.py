"""The ops in plain PyTorch. This is the only back end that another may import."""
