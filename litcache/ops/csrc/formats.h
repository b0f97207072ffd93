// The keys, or the values, of one KV head in one of their stored formats. codec.py describes the codes.
//
// Keys and all scales are [place / 16][element][place % 16], so that scores need no horizontal sums; values are
// [place][element].
#pragma once

#include "table.h"
#include "tile.h"

namespace litcache {

constexpr Int kKeyTile = 16;

enum class Format : Int { f32, bf16, f16, int8, int4 };

struct Codec {
  Format format;
  Int size, groups;  // no groups for floats

  Int width() const { return format == Format::int4 ? size / 2 : size; }
  Int entry_bytes() const { return width() * (format == Format::f32 ? 4 : groups ? 1 : 2); }
};

inline float sum_of(const float* values, Int count) {
  Vec sum{};
  for_vectors(count, [&](Int i, auto n) { sum += load(values + i, n); });
  return sum_lanes(sum);
}

// The entries of one head from some place on, which for tiled data must be the first of a tile.
struct Entries {
  Codec codec;
  char* data;
  F16* scales;

  Entries(const Codec& codec, const Stored& stored, Int place)
      : codec(codec),
        data(static_cast<char*>(stored.data) + place * codec.entry_bytes()),
        scales(codec.groups ? static_cast<F16*>(stored.scales) + place * 2 * codec.groups : nullptr) {}

  // Element `index` of [scales | offsets], for the entry at `place` and those after it in its tile.
  F16* scale_at(Int index, Int place) const {
    return scales + (place / kKeyTile * 2 * codec.groups + index) * kKeyTile + place % kKeyTile;
  }

  // Calls body(a value of the element type, group, its first dimension, its first stored element, its size).
  template <class Body>
  LITCACHE_INLINE void for_groups(Body body) const {
    if (!codec.groups) return with_type(DType(codec.format), [&](auto type) { body(type, 0, 0, 0, codec.size); });
    const Int size = codec.size / codec.groups, half = codec.size / 2;
    for (Int group = 0, first = 0; group < codec.groups; ++group, first += size) {
      if (codec.format == Format::int8) {
        body(Code<0, 255>{}, group, first, first, size);
      } else if (first < half) {
        body(Code<0, 15>{}, group, first, first, size);
      } else {
        body(Code<4, 15>{}, group, first, first - half, size);
      }
    }
  }

  void write(const float* in, Int place, bool tiled) const {
    const Int stride = tiled ? kKeyTile : 1, lane = tiled ? place % kKeyTile : 0;
    for_groups([&](auto type, Int group, Int first, Int element, Int size) {
      using T = decltype(type);
      T* out = reinterpret_cast<T*>(data) + (place - lane) * codec.width() + lane + element * stride;
      if constexpr (sizeof(T) > 1) {
        for (Int d = 0; d < size; ++d) narrow(in[d], out + d * stride);
      } else {
        const auto [low, high] = std::minmax_element(in + first, in + first + size);
        const float poison = dot(in + first, in + first, size) * 0;  // keeps NaN, which comparisons lose
        narrow((*high - *low) / T::kTop + poison, scale_at(group, place));
        narrow(*low, scale_at(codec.groups + group, place));
        const float step = load(scale_at(group, place), 1)[0];
        const float offset = load(scale_at(codec.groups + group, place), 1)[0];
        for (Int d = 0; d < size; ++d) {
          const float steps = (in[first + d] - offset) / step;
          out[d * stride].set(step > 0 && steps > 0 ? std::min<float>(steps, T::kTop) + 0x1p23f - 0x1p23f : 0);
        }
      }
    });
  }
};

}  // namespace litcache
