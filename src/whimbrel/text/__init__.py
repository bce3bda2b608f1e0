"""Tokenizers, chat templates, grammars and the parsers of replies."""
