# How scripts/wheels builds llama.cpp: as llama.cmake does, but for every CPU of this architecture.
include("${CMAKE_CURRENT_LIST_DIR}/llama.cmake")

set(GGML_NATIVE OFF CACHE BOOL "Use no more of this machine's CPU than the others have")

# Everything goes inside the package, where the backends can be found and no library is there twice.
set(CMAKE_INSTALL_BINDIR llama_cpp/lib CACHE STRING "Where the backends go")
set(CMAKE_INSTALL_LIBDIR llama_cpp/lib CACHE STRING "Where the libraries go")
set(CMAKE_INSTALL_INCLUDEDIR llama_cpp/include CACHE STRING "Where the headers go")

# On Linux, there is a CPU backend for each generation of CPUs, and ggml loads the best one that can run.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set(GGML_BACKEND_DL ON CACHE BOOL "Load the backends at run time")
    set(GGML_CPU_ALL_VARIANTS ON CACHE BOOL "Build every CPU backend")
    set(CMAKE_INSTALL_RPATH "$ORIGIN")
    if(PROJECT_NAME STREQUAL "ggml")
        add_compile_options("$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,ggml>:-include${CMAKE_CURRENT_LIST_DIR}/backend_folder.h>")
    endif()
endif()
