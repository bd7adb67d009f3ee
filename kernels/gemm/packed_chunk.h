// Loads chunks from lines that have unit stride, but are aligned only as their elements are.
// A chunk that would cross the end of its line is read from further back, and then shifted.
#pragma once

#include "common.h"

template <typename T>
METAL_FUNC uint4 packed_chunk_at(device const T* first) {
  if (sizeof(T) == 4) {
    return uint4(*reinterpret_cast<device const packed_uint4*>(first));
  }
  device const packed_ushort4* halves = reinterpret_cast<device const packed_ushort4*>(first);
  return uint4(as_type<uint2>(ushort4(halves[0])), as_type<uint2>(ushort4(halves[1])));
}

// Returns how many elements of the chunk at `position` lie past `end`.
template <typename T>
METAL_FUNC uint overhang(uint position, uint end) {
  return max(position + uint(16 / sizeof(T)), end) - end;
}

// Moves the elements `count` places towards the start. Zeros follow them.
template <typename T>
METAL_FUNC uint4 shifted(uint4 chunk, uint count) {
  const uint bytes = count * sizeof(T);
  if (bytes & 8) {
    chunk = uint4(chunk.z, chunk.w, 0u, 0u);
  }
  if (bytes & 4) {
    chunk = uint4(chunk.y, chunk.z, chunk.w, 0u);
  }
  if (bytes & 2) {
    chunk = (chunk >> uint4(16u)) | (uint4(chunk.y, chunk.z, chunk.w, 0u) << uint4(16u));
  }
  return chunk;
}

// Returns the chunk at `position` of a line, with zeros from `end` on.
template <typename T>
METAL_FUNC uint4 packed_chunk_before(device const T* first, uint position, uint end) {
  const uint back = overhang<T>(position, end);
  return position < end ? shifted<T>(packed_chunk_at(first - back), back) : uint4(0u);
}
