# What every build of llama.cpp for draftline has in common: see quick.cmake and portable.cmake.
# CMake reads such a file at each project(), as CMAKE_PROJECT_INCLUDE.

# Half of the build's time would go to llama.cpp's "common" library, which draftline never loads.
# llama-cpp-python forces it on in CMake's cache, and only a plain variable hides a cached one.
set(LLAMA_BUILD_COMMON OFF)

# These two are defaults, which CMAKE_ARGS can change.
set(LLAVA_BUILD OFF CACHE BOOL "The vision library, which draftline does not use")
set(GGML_RPC ON CACHE BOOL "The backend behind --rpc and `draftline worker`")

# A wheel cannot hold links, so it would hold each library under three names.
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)

# ggml's CPU backend is built with tile_config.h, which says why.
if(PROJECT_NAME STREQUAL "ggml" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    add_compile_options("$<$<IN_LIST:$<TARGET_PROPERTY:NAME>,ggml-cpu$<SEMICOLON>ggml-cpu-sapphirerapids>:-include${CMAKE_CURRENT_LIST_DIR}/tile_config.h>")
endif()
