"""`elastic-gpt plan`: what some GPUs can train in some hours. It needs no GPU, and no torch."""
