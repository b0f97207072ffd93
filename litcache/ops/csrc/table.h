// Where the kernels find each sequence's state. table.py packs these structs.
#pragma once

#include "kernel.h"

namespace litcache {

// Keys or values: floats, or codes with their scales.
struct Stored {
  void* data;
  void* scales;
};

// One KV head's entries in a segment: an immutable run that sequences share, and that every new token sees whole.
struct Segment {
  Stored keys, values;
  const void* biases;  // float16, added to the scores; or null
  Int count;
};

// One sequence's state in one cache slot: a tail of keys and values, or a convolution's inputs and a recurrent matrix.
struct SlotState {
  Stored first, second;
  Int capacity;     // of the tail, for each head
  Int tail_offset;  // the token at position p is entry p - tail_offset of the tail
  Int segment_count;
  Int segments_offset;  // in Ints, from this struct to its segments: [head][segment]
  Int query_count;      // an eviction policy may keep so many of the latest queries
  float* queries;

  const Segment* segments(Int head) const {
    return reinterpret_cast<const Segment*>(reinterpret_cast<const Int*>(this) + segments_offset) +
           head * segment_count;
  }
};

// One sequence's share of a step: `count` rows from `start` on, after `past` earlier tokens.
struct Span {
  Int start, count, past;
  const SlotState* states;
};

inline const Span& span_at(const Matrix& table, Int index) { return *reinterpret_cast<Span*>(table.row<Int>(index)); }

}  // namespace litcache
