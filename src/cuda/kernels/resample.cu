// Average pooling and resizing, in both directions. The formulas are in src/ops/resample/mod.rs.
#include "span.cuh"

template <class T> struct resample {
    using A = Wide<T>;
    i64 height, width, rows, columns;
    // From one term to the next: in the inputs, and in the weights.
    struct Steps { i64 input, weight; } down, across;
    // For each output row, and then each column: its first input, their number, and where in the table
    // its first weight is. The weights follow, each as the bits of the compute type.
    const i64* table;
    const T* sources;
    T* targets;

    // The weighted sum of `value(input)` for one row or column.
    template <class F> INLINE A mix(i64 output, Steps steps, F value) const {
        i64 input = table[3 * output], count = table[3 * output + 1], weight = table[3 * output + 2];
        LongSum<A> sum;
        _Pragma("unroll 1") for (; count > 0; count--, input += steps.input, weight += steps.weight) {
            sum.add(*reinterpret_cast<const A*>(table + weight) * value(input));
        }
        return sum.value();
    }

    INLINE void run(Span span) const {
        span.each([&](i64 at) {
            i64 line = at / columns, plane = line / rows, column = at - line * columns;
            targets[at] = T(mix(line - plane * rows, down, [&](i64 y) {
                const T* from = sources + (plane * height + y) * width;
                return mix(rows + column, across, [&](i64 x) { return A(from[x]); });
            }));
        });
    }
};
SPAN_KERNELS(resample)
