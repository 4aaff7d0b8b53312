// Looks up rows of a table, and adds up the gradient of each row in the order of its uses.
#include "span.cuh"

template <class T> struct embedding_forward {
    const T* table;
    const i64* ids;
    i64 width;
    T* ys;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            i64 position = at / width, id = ids[position];
            store(ys + at, id < 0 ? Values<Wide<T>, N>{} : load<N>(table + at + (id - position) * width));
        });
    }
};
SPAN_KERNELS(embedding_forward)

template <class T> struct embedding_backward {
    const T* dys;
    // Sorted, each id * key_count + position, with the place where each id starts.
    const i64 *keys, *starts;
    i64 key_count, width, padding;
    T* gradient;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            i64 id = at / width, column = at - id * width, end = id == padding ? 0 : starts[id + 1];
            LongSum<Wide<T>> totals[N];
            _Pragma("unroll 2") for (i64 use = starts[id]; use < end; use++) {
                auto dy = load<N>(dys + (keys[use] - id * key_count) * width + column);
                UNROLL for (int i = 0; i < N; i++) totals[i].add(dy[i]);
            }
            store(gradient + at, generate<N>([&](int i) { return totals[i].value(); }));
        });
    }
};
SPAN_KERNELS(embedding_backward)
