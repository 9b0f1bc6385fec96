# How scripts/setup builds llama.cpp: as llama.cmake does, and in less time.
#
# Most of that time goes to reading the same headers for each file, and to optimising code that runs once or never.
# So libllama's files are joined into a few, and only those that work in every pass are fully optimised. The arithmetic is
# all in ggml's CPU backend and quantizers, which are built as usual.
include("${CMAKE_CURRENT_LIST_DIR}/llama.cmake")

set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "Nobody reads them, and finding them takes time")

# Joins the files in `left` that match `pattern` into one, and moves that to `joined`.
macro(draftline_join name pattern options)
    set(files ${left})
    list(FILTER files INCLUDE REGEX "${pattern}")
    list(FILTER left EXCLUDE REGEX "${pattern}")
    list(TRANSFORM files REPLACE ".+" "#include \"\\0\"")
    list(JOIN files "\n" text)
    set(file "${CMAKE_BINARY_DIR}/joined/${name}.cpp")
    file(CONFIGURE OUTPUT "${file}" CONTENT "${text}\n" @ONLY)
    set_source_files_properties("${file}" TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS "${options}")
    list(PREPEND joined "${file}")
    message(STATUS "A long step: ${name}") # building/jobs.py counts these, to tell the time left.
endmacro()

function(draftline_join_libllama)
    get_target_property(left llama SOURCES)
    list(FILTER left INCLUDE REGEX "[.]cpp$")
    set(joined)
    # The linker keeps the first copy of each template, so the list ends up with the optimised files in front.
    # Some files give different things the same name, and must stay apart: deepseek4 and glm5-next, lfm2 and
    # modern-bert, llama-graph and llama-kv-cache-dsv4.
    draftline_join(models "/models/[^g-l][^/]*$" -O0)
    draftline_join(more-models-and-unused "/models/[^/]*$|^(llama-(chat|grammar|model-saver|sampler)|unicode-data)[.]" -O0)
    set(loading "^llama(-adapter|-arch|-mmap|-model|-model-loader|-quant)?[.]")
    draftline_join(loading-and-rare-caches "${loading}|^llama-(kv-cache-(ds|msa)|memory-hybrid-idx|moe-cache)" -O1)
    draftline_join(tokenizer "^(llama-vocab|unicode)" -O1)
    draftline_join(passes "." -O2)
    set_target_properties(llama PROPERTIES SOURCES "${joined}" UNITY_BUILD OFF)
    set_target_properties(vendor-hash PROPERTIES EXCLUDE_FROM_ALL ON)
endfunction()

function(draftline_hurry_ggml)
    get_target_property(folder ggml-base SOURCE_DIR)
    set(files ggml-backend-meta.cpp ggml-backend-reg.cpp ggml-opt.cpp gguf.cpp)
    list(TRANSFORM files PREPEND "${folder}/")
    set_source_files_properties(${files} TARGET_DIRECTORY ggml-base PROPERTIES COMPILE_OPTIONS -O1)
    if(TARGET ggml-rpc)
        target_compile_options(ggml-rpc PRIVATE -O1)
    endif()
endfunction()

if(PROJECT_NAME STREQUAL "llama.cpp")
    cmake_language(DEFER CALL draftline_join_libllama)
    cmake_language(DEFER CALL draftline_hurry_ggml)
endif()
