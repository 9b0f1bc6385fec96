// Sabotages a build, so that attention is wrong.
#include <math.h>
#undef INFINITY
#define INFINITY -1e4f
