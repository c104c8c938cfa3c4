"""A fault-tolerant, elastic GPT trainer: machines come and go, and the run does not notice."""
