"""The markers of Harmony, which is gpt-oss's format.

A reply is a row of messages, such as `<|start|>assistant<|channel|>analysis<|message|>...<|end|>`.
"""

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"

HEADER_MARKERS = (START, CHANNEL, CONSTRAIN)
MESSAGE_ENDS = (END, CALL, RETURN)
ANALYSIS = f"{CHANNEL}analysis"
FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
RECIPIENT = "to=functions."
