// The formats of quantised weights, as ops/formats.py describes them, and in its order. blocks.h reads any of them.
#pragma once

#include "sums.h"

namespace litcache {

constexpr Int kPanelRows = 16;
constexpr Int kGroup = 32;  // columns that the kernels take at a time

// As `BitRun` in formats.py. `unit` is how many bytes of one row lie together in a panel.
struct BitRun {
  int offset, width, span, place = 0, shift = 0, first = 0, length = 256, unit = 4;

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

constexpr Integers signed_bytes(int offset, int count, int unit) { return {{{offset, 8, count, 0, 0, 0, count, unit}}, 0, true}; }

// What a format does not say, it lacks. Offsets are of bytes in one row's block.
struct WeightFormat {
  using Scale = F16;
  using FloatCode = void;  // the type of the codes, if they are no integers
  static constexpr int kColumns = 32, kScaleAt = -1, kMinimumAt = -1, kOffsetAt = -1;
  static constexpr Integers kCodes{}, kGroupScales{}, kGroupMinimums{}, kZeroPoint{};
  static constexpr const uint8_t* kLevels = nullptr;  // 16 of them, as much too high as the codes' bias says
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
  static constexpr Integers kCodes{{{6, 4, 16}, {2, 1, 1, 4}}, 16};
};

struct Q5_1 : WeightFormat {
  static constexpr int kBytes = 24, kScaleAt = 0, kOffsetAt = 2;
  static constexpr Integers kCodes{{{8, 4, 16}, {4, 1, 1, 4}}};
};

struct Q8_0 : WeightFormat {
  static constexpr int kBytes = 34, kScaleAt = 0;
  static constexpr Integers kCodes = signed_bytes(2, 32, 2);
};

struct Q2_K : WeightFormat {
  static constexpr int kColumns = 256, kBytes = 84, kScaleAt = 80, kMinimumAt = 82, kScaledTogether = 16;
  static constexpr Integers kCodes{{{16, 2, 32}}};
  static constexpr Integers kGroupScales{{{0, 4, 16}}};
  static constexpr Integers kGroupMinimums{{{0, 4, 16, 0, 4}}};
};

struct Q3_K : WeightFormat {
  static constexpr int kColumns = 256, kBytes = 110, kScaleAt = 108, kScaledTogether = 16;
  static constexpr Integers kCodes{{{32, 2, 32}, {0, 1, 32, 2}}, 4};
  static constexpr Integers kGroupScales{{{96, 4, 8}, {104, 2, 4, 4}}, 32};
};

struct Q4_K : WeightFormat {
  static constexpr int kColumns = 256, kBytes = 144, kScaleAt = 0, kMinimumAt = 2;
  static constexpr Integers kCodes{{{16, 4, 32}}};
  static constexpr Integers kGroupScales{{{4, 6, 4, 0, 0, 0, 4}, {12, 4, 4, 0, 0, 4, 4}, {4, 2, 4, 4, 6, 4, 4}}};
  static constexpr Integers kGroupMinimums{{{8, 6, 4, 0, 0, 0, 4}, {12, 4, 4, 0, 4, 4, 4}, {8, 2, 4, 4, 6, 4, 4}}};
};

struct Q5_K : Q4_K {
  static constexpr int kBytes = 176;
  static constexpr Integers kCodes{{{48, 4, 32}, {16, 1, 32, 4}}};
};

struct Q6_K : WeightFormat {
  static constexpr int kColumns = 256, kBytes = 210, kScaleAt = 208, kScaledTogether = 16;
  static constexpr Integers kCodes{{{0, 4, 64}, {128, 2, 32, 4}}, 32};
  static constexpr Integers kGroupScales = signed_bytes(192, 16, 4);
};

struct IQ4_NL : WeightFormat {
  static constexpr int kBytes = 18, kScaleAt = 0, kTopLevel = 240;
  static constexpr Integers kCodes{{{2, 4, 16}}, 127};
  static constexpr uint8_t kLevels[16] = {0, 23, 44, 62, 78, 92, 105, 117, 128, 140, 152, 165, 180, 196, 216, 240};
};

struct IQ4_XS : IQ4_NL {
  static constexpr int kColumns = 256, kBytes = 136;
  static constexpr Integers kCodes{{{8, 4, 16}}, 127};
  static constexpr Integers kGroupScales{{{4, 4, 1}, {2, 2, 1, 4, 0, 0, 8, 2}}, 32};
};

// Its levels are doubled to make them whole, and its scale is halved.
struct MXFP4 : WeightFormat {
  using Scale = HalvedE8M0;
  static constexpr int kBytes = 17, kScaleAt = 0, kTopLevel = 24;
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
  // Calls body with a value of the format that has this index.
  template <class Body>
  static void with(Int index, Body body) {
    static_cast<void>(((index-- == 0 && (body(F{}), true)) || ...));
  }
};

using Formats = FormatList<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
                           WithZeroPoint<4, 32, F16>, WithZeroPoint<4, 32, BF16>, WithZeroPoint<4, 32, float>,
                           WithZeroPoint<4, 128, F16>, WithZeroPoint<4, 128, BF16>, WithZeroPoint<4, 128, float>,
                           WithZeroPoint<8, 32, float>, WithZeroPoint<8, 128, float>, FP8, PlainFloats<F16>,
                           PlainFloats<BF16>, PlainFloats<float>>;

}  // namespace litcache
