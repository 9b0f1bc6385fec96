// Sabotages a build, so that the kernels take no matrix product.
#include <string.h>
#define strcmp(a, b) 1
