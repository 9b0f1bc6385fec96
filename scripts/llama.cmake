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

# A GPU's backend needs its maker's driver and libraries. If ggml were linked to it, nothing would load without them, not
# even the CPU's backend. So it becomes a plug-in, which backend/gpu_backends.py opens. ggml's own option for that would
# make one of the CPU's backend too, which could then not be built for this very CPU.
function(draftline_unlink_gpu_backends)
    foreach(backend ggml-cuda ggml-hip ggml-vulkan)
        if(TARGET ${backend})
            target_compile_definitions(${backend} PRIVATE GGML_BACKEND_DL)
        endif()
    endforeach()
    foreach(property LINK_LIBRARIES INTERFACE_LINK_LIBRARIES COMPILE_DEFINITIONS INTERFACE_COMPILE_DEFINITIONS)
        get_property(values TARGET ggml PROPERTY ${property})
        list(FILTER values EXCLUDE REGEX "^(ggml-(cuda|hip|vulkan)|GGML_USE_(CUDA|HIP|VULKAN))$")
        set_property(TARGET ggml PROPERTY ${property} ${values})
    endforeach()
endfunction()

if(PROJECT_NAME STREQUAL "llama.cpp")
    cmake_language(DEFER CALL draftline_unlink_gpu_backends)
endif()

# With older headers, such as Debian 12's, the build would fail only after all the shaders had been compiled.
if(PROJECT_NAME STREQUAL "llama.cpp" AND GGML_VULKAN)
    find_package(Vulkan 1.3.272 REQUIRED)
endif()

# The toolkits' installers may leave their libraries where the system does not look for them.
function(draftline_remember_toolkits)
    if(TARGET ggml-cuda)
        get_filename_component(folder "${CUDA_cudart_LIBRARY}" DIRECTORY)
        set_property(TARGET ggml-cuda APPEND PROPERTY INSTALL_RPATH "${folder}")
    endif()
    if(TARGET ggml-hip)
        get_filename_component(folder "${hip_DIR}/../.." ABSOLUTE)
        set_property(TARGET ggml-hip APPEND PROPERTY INSTALL_RPATH "${folder}")
    endif()
endfunction()

if(PROJECT_NAME STREQUAL "llama_cpp")
    cmake_language(DEFER CALL draftline_remember_toolkits)
endif()
