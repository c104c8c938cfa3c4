// Run as `node in_transformers.mjs EXPORT < QUESTION`, where Transformers.js is installed.
import { readFileSync } from "node:fs";
import { env, pipeline } from "@huggingface/transformers";

env.allowRemoteModels = false;
const question = JSON.parse(readFileSync(0, "utf8"));
const greedy = { max_new_tokens: question.new_tokens, do_sample: false };
const found = { version: env.version };
for (const dtype of ["fp32", "q8"]) {
  const { model, tokenizer } = await pipeline("text-generation", process.argv[2], { dtype });
  found.ids ??= question.texts.map((text) => tokenizer.encode(text));
  found[dtype] = [];
  for (const prompt of question.prompts) {
    const written = await model.generate({ ...tokenizer(prompt), ...greedy });
    found[dtype].push(written.tolist()[0].map(Number));
  }
}
console.log(JSON.stringify(found));
