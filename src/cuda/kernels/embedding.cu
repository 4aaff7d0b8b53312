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

// A frequent id's uses are summed in segments of the sorted keys first, so that no thread adds them all.
constexpr int SEGMENT = 64;

template <class T> struct embedding_segments {
    const T* dys;
    const i64* keys;
    i64 key_count, width;
    // A row for each segment. It is written only if the segment has one id.
    Wide<T>* sums;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            const i64* segment = keys + at / width * SEGMENT;
            i64 first_key = segment[0] / key_count * key_count, column = at % width;
            if (segment[0] < 0 || segment[SEGMENT - 1] - first_key >= key_count) return;
            Values<Wide<T>, N> total{};
            for (int first = 0; first < SEGMENT; first += 8) {
                Values<Wide<T>, N> run{};
                _Pragma("unroll 4") for (int use = first; use < first + 8; use++) {
                    auto dy = load<N>(dys + (segment[use] - first_key) * width + column);
                    UNROLL for (int i = 0; i < N; i++) run[i] += dy[i];
                }
                UNROLL for (int i = 0; i < N; i++) total[i] += run[i];
            }
            store(sums + at, total);
        });
    }
};
SPAN_KERNELS(embedding_segments)

template <class T> struct embedding_backward {
    const T* dys;
    // Sorted, each id * key_count + position, with the place where each id starts.
    const i64 *keys, *starts;
    const Wide<T>* segment_sums;
    i64 key_count, width, padding;
    T* gradient;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            i64 id = at / width, column = at - id * width, end = id == padding ? 0 : starts[id + 1];
            LongSum<Wide<T>> totals[N];
            _Pragma("unroll 1") for (i64 use = starts[id]; use < end;) {
                bool is_segment = use % SEGMENT == 0 && use + SEGMENT <= end;
                auto dy = is_segment ? load<N>(segment_sums + use / SEGMENT * width + column) : load<N>(dys + (keys[use] - id * key_count) * width + column);
                use += is_segment ? SEGMENT : 1;
                UNROLL for (int i = 0; i < N; i++) totals[i].add(dy[i]);
            }
            store(gradient + at, generate<N>([&](int i) { return totals[i].value(); }));
        });
    }
};
SPAN_KERNELS(embedding_backward)
