"""Records what llama.cpp's converter and Transformers make of each tiny checkpoint. No test runs this.

    python -m tests.rigs.record_references LLAMA_CPP > tests/models/references.json

It needs a copy of llama.cpp's source, and the packages that its converter asks for.
"""

import json
import sys
import tempfile
from pathlib import Path


def main(source):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf
    import torch
    from transformers import AutoModelForCausalLM

    from tests.rigs import checkpoints

    lines = []
    for case, (family, _) in checkpoints.CASES.items():
        with tempfile.TemporaryDirectory() as work:
            folder, target = checkpoints.write(Path(work), case), Path(work, "model.gguf")
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            logits = model(torch.tensor([checkpoints.TOKENS])).logits[0, -1, :32].tolist()
            kind = conversion.get_model_class(f"{family}ForCausalLM")
            converter = kind(folder, gguf.LlamaFileType.MOSTLY_BF16, target)
            converter.set_vocab = lambda: None  # It takes only the tokenizers of published models.
            converter.write()
            found = checkpoints.described(target) | {"logits": [round(one, 4) for one in logits]}
        lines.append(f"{json.dumps(case)}: {json.dumps(found)}")
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main(sys.argv[1])
