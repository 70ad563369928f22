"""Build a transformers model without allocating its weights, and fill it from a URL.

python -m examples.transformers_model
"""

import asyncio

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import aiotensor

MODEL = "distilbert/distilgpt2"


async def load_model(url=f"hf://{MODEL}"):
    config = AutoConfig.from_pretrained(MODEL)
    with aiotensor.empty_weights():
        model = AutoModelForCausalLM.from_config(config)
    # Skip the attention masks in this old checkpoint, because the model computes its own.
    await aiotensor.load_into(model, url, select=lambda name: not name.endswith(".attn.bias"))
    return model.eval()


def continue_text(model, text):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer(text, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=12, do_sample=False)[0])


if __name__ == "__main__":
    print(continue_text(asyncio.run(load_model()), "The weights arrived"))
