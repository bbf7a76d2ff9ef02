"""Sentence embeddings with Xenova/all-MiniLM-L6-v2, at several batch sizes and lengths.

It needs onnx, onnxruntime, huggingface_hub and tokenizers 1.0 or later, and downloads 90 MB.
"""

import argparse

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import raster as rs
import raster.onnx

MODEL = "Xenova/all-MiniLM-L6-v2"
QUESTION = "Where does the cat sleep?"
ANSWERS = ["Our kitten naps on the sofa.", "Interest rates rose again in March.", "Boil the pasta briefly."]
ESSAY = "Most of a tensor framework, outside its large products, copies a box from here to there. " * 3


@rs.jit
def pooled(tokens, mask):
    """The mean of each sentence's tokens, scaled to length 1."""
    total = rs.sum(rs.where(mask[:, :, None], tokens, 0), axis=1)
    return total * rs.rsqrt(rs.sum(total * total, axis=1, keepdims=True))


def main(device):
    path = hf_hub_download(MODEL, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    ours, theirs = raster.onnx.prepare(path, device), onnxruntime.InferenceSession(path)

    def embed(sentences):
        encoded = tokenizer.encode_batch(sentences, padding=Padding())  # to the longest of them
        inputs = {
            "input_ids": np.int64([x.ids for x in encoded]),
            "attention_mask": np.int64([x.attention_mask for x in encoded]),
            "token_type_ids": np.int64([x.type_ids for x in encoded]),
        }
        tokens = ours.run(inputs)["last_hidden_state"]
        np.testing.assert_allclose(tokens, theirs.run(None, inputs)[0], atol=1e-4)
        print(f"batch and length {tokens.shape[:2]}: {len(ours.executor(inputs).plan.launches)} launches")
        return pooled(tokens, inputs["attention_mask"])

    question, answers, _ = embed([QUESTION]), embed(ANSWERS), embed([ESSAY, QUESTION])
    print(f"{QUESTION} {ANSWERS[np.argmax(answers @ question[0])]}")
    print(f"all-MiniLM-L6-v2 on {device}: matches ONNX Runtime")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cuda, vulkan or cpu")
    main(parser.parse_args().device)
