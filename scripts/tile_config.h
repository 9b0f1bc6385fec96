// Corrects GCC's declaration of an AMX intrinsic while llama.cpp is being built.
//
// Some versions of GCC, such as 12.2, declare that _tile_loadconfig reads 8 bytes, though it reads 64. The optimiser
// then drops the stores that fill the rest, and llama.cpp crashes at its first AMX product. llama.cmake puts this
// declaration in its place.
#if defined(__AMX_TILE__) && defined(__GNUC__) && !defined(__clang__)
#include <immintrin.h>
#undef _tile_loadconfig
#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg %0" : : "m"(*(const char(*)[64])(config)))
#endif
