"""The server's limits on requests. docs/server.md lists these for users."""

MAX_BODY_BYTES = 32 * 2**20
MAX_BODY_VALUES = 2**21  # counted as commas and opening brackets, before parsing
MAX_CONTAINERS = 2**17  # objects and arrays
MAX_DEPTH = 64
MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_N = 128
MAX_PROMPTS = 1024
MAX_CHOICES = 2048  # prompts × n
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_BAD_WORDS = 1024  # each of at most MAX_STOP_CHARACTERS
MAX_STOP_TOKENS = 1024
MAX_BIASES = 2**16  # over all choices, since each has its own copy; so do other lists of tokens
MAX_LOGPROBS = 20
MAX_SALT_CHARACTERS = 256
MAX_TOKENIZED = 2**17  # tokens, for routes that only count, or the context if that is more
MAX_OPEN_ANSWERS = 4096  # running and waiting, over all clients
MAX_STORED_RESPONSES = 4096
MAX_STORED_BYTES = 256 * 2**20  # over all of them
MAX_LARGE_INPUTS = 2  # that are parsed or decoded at once: more would starve the streams of the GIL
REQUEST_MEMORY_MIB = 2048  # by default, for all requests in flight
