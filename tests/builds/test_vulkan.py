"""tests/gpu/, on llama.cpp's Vulkan backend and a software driver."""

import pytest

from tests.rigs import other_build


@pytest.mark.slow
def test_on_a_gpu(request):
    other_build.run_tests(request.config.cache.mkdir("other-build"), "tests/gpu", on_gpu=True)
