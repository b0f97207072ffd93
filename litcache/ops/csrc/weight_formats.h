// The formats of quantised weights, as ops/formats.py describes them, and in its order. blocks.h reads any of them.
#pragma once

#include <cstdlib>

#include "sums.h"

namespace litcache {

constexpr Int kPanelRows = 16;
constexpr Int kGroup = 32;  // columns that the kernels take at a time

// As `BitRun` in formats.py. `unit` is how many bytes of one row lie together in a panel.
struct BitRun {
  int offset, width, span, place = 0, shift = 0, first = 0, length = 256, unit = 4;

  // The same run with some of the defaults changed.
  constexpr BitRun at_place(int bit) const { return {offset, width, span, bit, shift, first, length, unit}; }
  constexpr BitRun shifted(int bits) const { return {offset, width, span, place, bits, first, length, unit}; }
  constexpr BitRun of_four_from(int index) const { return {offset, width, span, place, shift, index, 4, unit}; }
  constexpr BitRun in_units_of(int bytes) const { return {offset, width, span, place, shift, first, length, bytes}; }

  constexpr int byte_of(int index) const { return index / span / (8 / width) * span + index % span; }
  constexpr int shift_of(int index) const { return shift + index / span % (8 / width) * width; }
};

struct Integers {
  BitRun runs[3];  // those that are not used have no width
  int bias = 0;
  bool is_signed = false;

  constexpr explicit operator bool() const { return runs[0].width > 0; }
  constexpr int bits() const { return runs[0].width + runs[1].width; }  // of codes
};

constexpr Integers signed_bytes(int offset, int count, int unit) {
  return {{BitRun{offset, 8, count}.in_units_of(unit)}, 0, true};
}

// What a format does not say, it lacks. Offsets are of bytes in one row's block.
struct WeightFormat {
  using Scale = F16;
  using FloatCode = void;  // the type of the codes, if they are no integers
  static constexpr int kColumns = 32, kScaleAt = -1, kMinimumAt = -1, kOffsetAt = -1;
  static constexpr Integers kCodes{}, kGroupScales{}, kGroupMinimums{}, kZeroPoint{};
  static constexpr bool kHasLevels = false;  // then `kLevels` has 16, as much too high as the codes' bias says
  static constexpr int kTopLevel = 0;
  static constexpr int kScaledTogether = 32;  // columns that share all their scales, or 32 if more do
};

struct Q4_0 : WeightFormat {
  static constexpr int kBytes = 18, kScaleAt = 0;
  static constexpr Integers kCodes{{{2, 4, 16}}, 8};
};

struct Q4_1 : WeightFormat {
  static constexpr int kBytes = 20, kScaleAt = 0, kOffsetAt = 2;
  static constexpr Integers kCodes{{{4, 4, 16}}};
};

struct Q5_0 : WeightFormat {
  static constexpr int kBytes = 22, kScaleAt = 0;
  static constexpr Integers kCodes{{{6, 4, 16}, BitRun{2, 1, 1}.at_place(4)}, 16};
};

struct Q5_1 : WeightFormat {
  static constexpr int kBytes = 24, kScaleAt = 0, kOffsetAt = 2;
  static constexpr Integers kCodes{{{8, 4, 16}, BitRun{4, 1, 1}.at_place(4)}};
};

struct Q8_0 : WeightFormat {
  static constexpr int kBytes = 34, kScaleAt = 0;
  static constexpr Integers kCodes = signed_bytes(2, 32, 2);
};

struct Q2_K : WeightFormat {
  static constexpr int kColumns = 256, kBytes = 84, kScaleAt = 80, kMinimumAt = 82, kScaledTogether = 16;
  static constexpr Integers kCodes{{{16, 2, 32}}};
  static constexpr Integers kGroupScales{{{0, 4, 16}}};
  static constexpr Integers kGroupMinimums{{BitRun{0, 4, 16}.shifted(4)}};
};

struct Q3_K : WeightFormat {
  static constexpr int kColumns = 256, kBytes = 110, kScaleAt = 108, kScaledTogether = 16;
  static constexpr Integers kCodes{{{32, 2, 32}, BitRun{0, 1, 32}.at_place(2)}, 4};
  static constexpr Integers kGroupScales{{{96, 4, 8}, BitRun{104, 2, 4}.at_place(4)}, 32};
};

struct Q4_K : WeightFormat {
  static constexpr int kColumns = 256, kBytes = 144, kScaleAt = 0, kMinimumAt = 2;
  static constexpr Integers kCodes{{{16, 4, 32}}};
  static constexpr Integers kGroupScales{{
      BitRun{4, 6, 4}.of_four_from(0),
      BitRun{12, 4, 4}.of_four_from(4),
      BitRun{4, 2, 4}.of_four_from(4).shifted(6).at_place(4),
  }};
  static constexpr Integers kGroupMinimums{{
      BitRun{8, 6, 4}.of_four_from(0),
      BitRun{12, 4, 4}.of_four_from(4).shifted(4),
      BitRun{8, 2, 4}.of_four_from(4).shifted(6).at_place(4),
  }};
};

struct Q5_K : Q4_K {
  static constexpr int kBytes = 176;
  static constexpr Integers kCodes{{{48, 4, 32}, BitRun{16, 1, 32}.at_place(4)}};
};

struct Q6_K : WeightFormat {
  static constexpr int kColumns = 256, kBytes = 210, kScaleAt = 208, kScaledTogether = 16;
  static constexpr Integers kCodes{{{0, 4, 64}, BitRun{128, 2, 32}.at_place(4)}, 32};
  static constexpr Integers kGroupScales = signed_bytes(192, 16, 4);
};

struct IQ4_NL : WeightFormat {
  static constexpr int kBytes = 18, kScaleAt = 0, kTopLevel = 240;
  static constexpr bool kHasLevels = true;
  static constexpr Integers kCodes{{{2, 4, 16}}, 127};
  static constexpr uint8_t kLevels[16] = {0, 23, 44, 62, 78, 92, 105, 117, 128, 140, 152, 165, 180, 196, 216, 240};
};

struct IQ4_XS : IQ4_NL {
  static constexpr int kColumns = 256, kBytes = 136;
  static constexpr Integers kCodes{{{8, 4, 16}}, 127};
  static constexpr Integers kGroupScales{{{4, 4, 1}, BitRun{2, 2, 1}.at_place(4).in_units_of(2)}, 32};
};

// Its levels are doubled to make them whole, and its scale is halved.
struct MXFP4 : WeightFormat {
  using Scale = HalvedE8M0;
  static constexpr int kBytes = 17, kScaleAt = 0, kTopLevel = 24;
  static constexpr bool kHasLevels = true;
  static constexpr Integers kCodes{{{1, 4, 16}}, 12};
  static constexpr uint8_t kLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
};

template <int Width, int Columns, class ScaleType>
struct WithZeroPoint : WeightFormat {
  using Scale = ScaleType;
  static constexpr int kColumns = Columns, kScaleAt = Columns * Width / 8, kBytes = kScaleAt + sizeof(Scale) + 1;
  static constexpr Integers kCodes = Width == 4 ? Integers{{{0, 4, 16}}} : signed_bytes(0, Columns, 2);
  static constexpr Integers kZeroPoint = signed_bytes(kBytes - 1, 1, 1);
};

struct FP8 : WeightFormat {
  using Scale = float;
  using FloatCode = E4M3;
  static constexpr int kColumns = 128, kBytes = 132, kScaleAt = 128;
};

template <class T>
struct PlainFloats : WeightFormat {
  using FloatCode = T;
  static constexpr int kBytes = 32 * sizeof(T);
};

template <class... F>
struct FormatList {
  // Calls body with a value of the format that has this index. Only a stale build could be given another.
  template <class Body>
  static void with(Int index, Body body) {
    const bool is_known = ((index-- == 0 && (body(F{}), true)) || ...);
    if (!is_known) std::abort();
  }
};

using Formats = FormatList<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
                           WithZeroPoint<4, 32, F16>, WithZeroPoint<4, 32, BF16>, WithZeroPoint<4, 32, float>,
                           WithZeroPoint<4, 128, F16>, WithZeroPoint<4, 128, BF16>, WithZeroPoint<4, 128, float>,
                           WithZeroPoint<8, 32, float>, WithZeroPoint<8, 128, float>, FP8, PlainFloats<F16>,
                           PlainFloats<BF16>, PlainFloats<float>>;

}  // namespace litcache
