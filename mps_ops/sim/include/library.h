// The stand-in for Metal's standard library. It offers nothing that Metal lacks.
// A backend_*.h comes first, and supplies the macros and the few primitives that differ.
#pragma once

#include "atomics.h"
#include "language.h"
#include "maths.h"
#include "simdgroups.h"
#include "utilities.h"
