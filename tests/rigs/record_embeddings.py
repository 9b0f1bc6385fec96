"""Records the vectors that the ONNX export of all-MiniLM-L6-v2 gives for a few texts. No test runs this.

    python tests/rigs/record_embeddings.py > tests/server/embeddings.json

It needs onnxruntime, tokenizers 0.22 and huggingface-hub.
"""

import json

TEXTS = [
    "The ferry leaves at 7:45, unless it's foggy.",
    "Naïve CAFÉ owners in 東京 pay $1,250—unbelievably!",
    "def parse(text):\n\treturn text.split()  # " + "a long comment " * 40,
]


def main():
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
    )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    lines = []
    for text in TEXTS:
        ids = np.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, inputs)[0][0].mean(axis=0)
        vector = np.round(mean / np.linalg.norm(mean) * 1e4).astype(int).tolist()
        lines.append(json.dumps({"text": text, "tokens": ids.size, "times_10000": vector}, separators=",:"))
    print("[\n" + ",\n".join(lines) + "\n]")


if __name__ == "__main__":
    main()
