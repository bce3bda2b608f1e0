"""The families that embed texts or score pairs of them, instead of generating."""
