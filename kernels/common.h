// Every kernel starts here. Names in capitals that no header defines are macros, which
// mps_ops/codegen puts in front of the source: each .metal file lists the ones it needs.
#pragma once

#include <metal_stdlib>

using namespace metal;

// An array stays in registers only while every index into it is a constant.
#define UNROLL _Pragma("clang loop unroll(full)")
// A loop that seldom turns, or whose turns would all load at once, is better left rolled.
#define NO_UNROLL _Pragma("clang loop unroll(disable)")

#define CONSTANT static constant constexpr

// Apple's compiler has miscompiled threadgroup memory under a limit of one simdgroup
// (MoltenVK#2711, cubek#645), so we never state one below two.
#define KERNEL(threads) \
  [[ kernel, max_total_threads_per_threadgroup((threads) < 64 ? 64 : (threads)) ]]
