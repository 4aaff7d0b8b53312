// Turns rows of llama.cpp's blocks into floats. src/cpu/dequantize.rs explains the layouts.
#include "span.cuh"

using Byte = unsigned char;

// The order of TYPES in src/base/quantized.rs.
enum : i64 { Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K };

INLINE float half_at(const Byte* bytes) { return __ushort_as_half(*reinterpret_cast<const unsigned short*>(bytes)); }

INLINE int nibble(const Byte* bytes, int at) { return bytes[at % 16] >> at / 16 * 4 & 15; }
INLINE int five_bits(const Byte* bytes, int at) { return nibble(bytes + 4, at) | (bytes[at / 8] >> at % 8 & 1) << 4; }
INLINE int two_bits(const Byte* bytes, int group, int at) { return bytes[group / 4 * 32 + at] >> group % 4 * 2 & 3; }
INLINE int four_bits(const Byte* bytes, int group, int at) { return bytes[group / 2 * 32 + at] >> group % 2 * 4 & 15; }

// N values of a row from `column` on, which lie in one half of a group.
template <int N> INLINE Values<float, N> values_at(i64 type, const Byte* row, int column) {
    int first = column % 32, group = column / 32 % 8, half = column / 16 % 16;
    auto scaled = [&](float scale, float offset, auto code) {
        return generate<N>([&](int i) { return __fmul_rn(scale, float(code(first + i))) - offset; });
    };
    auto with_six_bit_scales = [&](const Byte* block, auto code) {
        const Byte* packed = block + 4;
        int scale = group < 4 ? packed[group] & 63 : (packed[group + 4] & 15) | packed[group - 4] >> 6 << 4;
        int offset = group < 4 ? packed[group + 4] & 63 : packed[group + 4] >> 4 | packed[group] >> 6 << 4;
        return scaled(half_at(block) * scale, half_at(block + 2) * offset, code);
    };
    if (type == Q4_0) {
        const Byte* block = row + column / 32 * 18;
        return scaled(half_at(block), 0, [&](int at) { return nibble(block + 2, at) - 8; });
    }
    if (type == Q4_1) {
        const Byte* block = row + column / 32 * 20;
        return scaled(half_at(block), -half_at(block + 2), [&](int at) { return nibble(block + 4, at); });
    }
    if (type == Q5_0) {
        const Byte* block = row + column / 32 * 22;
        return scaled(half_at(block), 0, [&](int at) { return five_bits(block + 2, at) - 16; });
    }
    if (type == Q5_1) {
        const Byte* block = row + column / 32 * 24;
        return scaled(half_at(block), -half_at(block + 2), [&](int at) { return five_bits(block + 4, at); });
    }
    if (type == Q8_0) {
        const Byte* block = row + column / 32 * 34;
        return scaled(half_at(block), 0, [&](int at) { return int(static_cast<signed char>(block[2 + at])); });
    }
    if (type == Q2_K) {
        const Byte* block = row + column / 256 * 84;
        float scale = half_at(block + 80) * (block[half] & 15), offset = half_at(block + 82) * (block[half] >> 4);
        return scaled(scale, offset, [&](int at) { return two_bits(block + 16, group, at); });
    }
    if (type == Q3_K) {
        const Byte* block = row + column / 256 * 110;
        int low = block[96 + half % 8] >> half / 8 * 4 & 15, high = block[104 + half % 4] >> half / 4 * 2 & 3;
        return scaled(half_at(block + 108) * ((low | high << 4) - 32), 0, [&](int at) {
            return (two_bits(block + 32, group, at) | (block[at] >> group & 1) << 2) - 4;
        });
    }
    if (type == Q4_K) {
        const Byte* block = row + column / 256 * 144;
        return with_six_bit_scales(block, [&](int at) { return four_bits(block + 16, group, at); });
    }
    if (type == Q5_K) {
        const Byte* block = row + column / 256 * 176;
        return with_six_bit_scales(block, [&](int at) { return four_bits(block + 48, group, at) | (block[16 + at] >> group & 1) << 4; });
    }
    const Byte* block = row + column / 256 * 210;
    return scaled(half_at(block + 208) * static_cast<signed char>(block[192 + half]), 0, [&](int at) {
        int low = block[(group / 4 * 2 + group % 2) * 32 + at] >> group % 4 / 2 * 4 & 15;
        return (low | two_bits(block + 128, group, at) << 4) - 32;
    });
}

template <class T> struct dequantize {
    const Byte* blocks;
    i64 first_byte, row_bytes, type;
    // The row for each of the output's, or a negative number for zeros. Without them, the rows come in order.
    const i64* ids;
    i64 columns;
    T* ys;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            i64 position = at / columns, row = ids ? ids[position] : position;
            store(ys + at, row < 0 ? Values<float, N>{} : values_at<N>(type, blocks + first_byte + row * row_bytes, at - position * columns));
        });
    }
};
SPAN_KERNELS(dequantize)
