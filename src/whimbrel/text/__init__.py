"""One way in for text (`InputProcessor`) and one way out (`RequestState`), shared by every entry point."""
