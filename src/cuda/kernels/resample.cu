// Average pooling and resizing, in both directions. The formulas are in src/kernels/resample/mod.rs.
#include "span.cuh"

template <class T> struct resample {
    using A = Wide<T>;
    i64 height, width, rows, columns;
    // Where in the table the terms of each output row start, and where the last end; the same for the
    // columns; then the terms. Each is an input, and the bits of its weight in the compute type.
    const i64* table;
    const T* sources;
    T* targets;

    INLINE A weight(i64 term) const { return *reinterpret_cast<const A*>(table + term + 1); }

    INLINE void run(Span span) const {
        span.each([&](i64 at) {
            i64 line = at / columns, plane = line / rows;
            const i64 *row = table + line - plane * rows, *column = table + rows + 1 + at - line * columns;
            LongSum<A> total;
            _Pragma("unroll 1") for (i64 down = row[0]; down < row[1]; down += 2) {
                const T* from = sources + (plane * height + table[down]) * width;
                LongSum<A> sum;
                _Pragma("unroll 1") for (i64 across = column[0]; across < column[1]; across += 2) sum.add(weight(across) * A(from[table[across]]));
                total.add(weight(down) * sum.value());
            }
            targets[at] = T(total.value());
        });
    }
};
SPAN_KERNELS(resample)
