"""Quantizes a GGUF with llama.cpp's quantizer.

It runs in a child process: the one native call takes up to minutes and cannot be interrupted, and the
memory that it uses should not stay with the process that goes on to run the model.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import llama_cpp

from draftline.backend import library
from draftline.backend.threads import default_threads
from draftline.errors import RunError
from draftline.reporting import Advance

_TENSOR_LINE = re.compile(r"\[ *(\d+)/ *(\d+)\]")


def quantize(source: Path, target: Path, quant: str, advance: Advance) -> None:
    command = [sys.executable, "-P", "-m", __name__, str(source), str(target), quant]
    last_line = "it gave no reason"
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as child:
        try:
            for line in child.stderr or ():
                last_line = line.strip() or last_line
                if found := _TENSOR_LINE.match(line):
                    advance(int(found[1]), int(found[2]))
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        raise RunError(
            f"Quantizing to {quant} failed ({last_line.rstrip('.')}): "
            f"check the memory, and the free space in {target.parent}."
        )


def _main(source: str, target: str, quant: str) -> int:
    library.start()
    library.echo_log(True)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{'ALL' if quant == 'F32' else 'MOSTLY'}_{quant}")
    params.nthread = default_threads()
    return int(llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
