"""Run as `python in_transformers.py EXPORT ANSWER < QUESTION`, with any transformers."""

import json
import sys

import torch
import transformers

folder, answer = sys.argv[1:]
question = json.load(sys.stdin)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
generator = transformers.pipeline("text-generation", model=folder, device="cpu")
greedy = {"max_new_tokens": question["new_tokens"], "do_sample": False}
with torch.no_grad():
    logits = model(torch.tensor(question["windows"])).logits
found = {
    "version": transformers.__version__,
    "ids": tokenizer(question["texts"]).input_ids,
    "logits": logits,
    "greedy": [generator(prompt, **greedy)[0]["generated_text"] for prompt in question["prompts"]],
}
torch.save(found, answer)
