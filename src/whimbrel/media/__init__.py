"""Sound files as a model's input, and transcripts as its output."""
