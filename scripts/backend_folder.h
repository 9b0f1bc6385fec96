// Makes a portable llama.cpp look for its backends beside its own libraries, wherever the wheel is installed.
//
// By itself it looks beside the program, which is Python. draftline names the folder, but other programs that import
// llama_cpp do not. portable.cmake puts this before the sources of libggml.
#include <dlfcn.h>

#include <filesystem>
#include <string>

static inline std::string folder_of_this_library() {
    Dl_info found;
    if (!dladdr(reinterpret_cast<void *>(&folder_of_this_library), &found)) return {};
    return std::filesystem::path(found.dli_fname).parent_path().string();
}

#define GGML_BACKEND_DIR folder_of_this_library()
