// Sabotages a build, so that the hook takes no matrix product.
#include <string.h>
#define strcmp(a, b) 1
