"""The tests of all that touches llama.cpp's threads or backends, again on a build like a Mac's."""

import pytest

from tests.rigs import other_build


@pytest.mark.slow
def test_on_the_cpu(request):
    files = "engine/test_engine.py", "engine/test_concurrency.py", "engine/test_repeatable.py", "backend"
    files += "kernels/test_kernels_in_models.py", "warm/test_answers.py", "rpc"
    other_build.run_tests(
        request.config.cache.mkdir("other-build"), *(f"tests/{one}" for one in files), on_gpu=False
    )
