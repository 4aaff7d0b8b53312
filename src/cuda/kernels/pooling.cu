// Selection pooling. Forward goes through runs of outputs, and backward through runs of inputs.
#include "axis.cuh"
#include "runs.cuh"

// Enough for a run at a stride of 2, and for the rows that windows of 3 add on usual images.
constexpr int STAGED_INPUTS = 5120, STAGED_OUTPUTS = 2048;

struct Windows {
    Axis rows, columns;
    // How many consecutive planes have the same winners.
    i64 sharing;
    // Each winner's place in its window, as u8 or u32. Null if nothing will need them.
    Any winners;

    INLINE i64 output_plane() const { return rows.outputs * columns.outputs; }

    INLINE i64 first_winner(i64 plane) const { return (sharing == 1 ? plane : plane / sharing) * output_plane(); }
    INLINE unsigned winner(i64 at) const { return winners.dtype == Any::U8 ? winners.as<unsigned char>(at) : winners.as<unsigned>(at); }

    // A reader of the rows of `xs` that lie under a run of outputs.
    template <class T> INLINE auto inputs_under(Range outputs, const T* xs) const {
        auto line_of = [&](i64 at, int tap) {
            i64 line = columns.over_outputs(at), plane = rows.over_outputs(line);
            return plane * rows.size + min(max(rows.position(line - plane * rows.outputs, tap), i64(0)), rows.size - 1);
        };
        Range inputs{line_of(outputs.begin, 0) * columns.size, (line_of(outputs.end - 1, rows.kernel - 1) + 1) * columns.size};
        return staged<STAGED_INPUTS>(inputs, [=](i64 at) { return xs[at]; });
    }

    // The rows of outputs whose windows cover a run of inputs, where `planes` planes share them.
    INLINE Range outputs_over(Range inputs, i64 planes) const {
        i64 first = columns.over_size(inputs.begin), first_plane = rows.over_size(first);
        i64 last = columns.over_size(inputs.end - 1), last_plane = rows.over_size(last);
        i64 top = max(first - first_plane * rows.size - rows.position(0, rows.kernel - 1) + rows.stride - 1, i64(0)) / rows.stride;
        i64 bottom = min((last - last_plane * rows.size + rows.padding) / rows.stride + 1, rows.outputs);
        if (planes > 1 && first_plane < last_plane) top = 0, bottom = rows.outputs;
        return {(first_plane / planes * rows.outputs + min(top, rows.outputs)) * columns.outputs, (last_plane / planes * rows.outputs + bottom) * columns.outputs};
    }

    // Finds and saves the winner of output `at`, and returns its value.
    template <class T, class Read, class F> INLINE T choose(Read input, i64 at, F score_of) const {
        i64 line = columns.over_outputs(at), x = at - line * columns.outputs, plane = rows.over_outputs(line), y = line - plane * rows.outputs;
        int place = -1;
        Wide<T> best = 0;
        T value{};
        for (int row = 0; row < rows.kernel; row++) {
            if (!rows.holds(rows.position(y, row))) continue;
            i64 start = (plane * rows.size + rows.position(y, row)) * columns.size;
            for (int column = 0; column < columns.kernel; column++) {
                if (!columns.holds(columns.position(x, column))) continue;
                T candidate = input(start + columns.position(x, column));
                Wide<T> score = score_of(Wide<T>(candidate));
                // Not `score > best`: a NaN wins too, unless the best is one already.
                if (place < 0 || (!(score <= best) && best == best)) best = score, value = candidate, place = row * columns.kernel + column;
            }
        }
        if (winners.dtype == Any::U8) winners.as<unsigned char>(at) = place;
        else if (winners.data) winners.as<unsigned>(at) = place;
        return value;
    }
};

template <class T> struct pool_select {
    using A = Wide<T>;
    Windows windows;
    const T* xs;
    i64 has_target;
    double target;
    // Null if only the winners are wanted.
    T* ys;

    INLINE void run(Span span) const {
        each_run(span, [&](Range outputs) {
            auto input = windows.inputs_under(outputs, xs);
            outputs.each([&](i64 at) {
                T value = windows.choose<T>(input, at, [&](A x) { return has_target ? -fabs(x - A(target)) : x; });
                if (ys) ys[at] = value;
            });
        });
    }
};
SPAN_KERNELS(pool_select)

// Adds the channels in their order, as the CPU does, so that both pick the same winners.
template <class T> struct pool_channel_scores {
    using A = Wide<T>;
    const T* xs;
    i64 channels, plane;
    A* scores;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            const T* first = xs + at + at / plane * plane * (channels - 1);
            Values<A, N> score{};
            _Pragma("unroll 8") for (i64 channel = 0; channel < channels; channel++) {
                auto x = load<N>(first + channel * plane);
                UNROLL for (int i = 0; i < N; i++) score[i] -= x[i];
            }
            store(scores + at, score);
        });
    }
};
SPAN_KERNELS(pool_channel_scores)

template <class T> struct pool_gather {
    Windows windows;
    const T* xs;
    T* ys;

    INLINE void run(Span span) const {
        const Axis &rows = windows.rows, &columns = windows.columns;
        each_run(span, [&](Range outputs) {
            auto input = windows.inputs_under(outputs, xs);
            outputs.each([&](i64 at) {
                i64 line = columns.over_outputs(at), plane = rows.over_outputs(line), y = line - plane * rows.outputs, output = at - plane * windows.output_plane();
                unsigned place = windows.winner(windows.first_winner(plane) + output), width = columns.kernel;
                ys[at] = input((plane * rows.size + rows.position(y, place / width)) * columns.size + columns.position(output - y * columns.outputs, place % width));
            });
        });
    }
};
SPAN_KERNELS(pool_gather)

template <class T> struct pool_backward {
    Windows windows;
    const T* dys;
    T* dxs;

    INLINE void run(Span span) const {
        const Axis &rows = windows.rows, &columns = windows.columns;
        each_run(span, [&](Range inputs) {
            auto dy = staged<STAGED_OUTPUTS>(windows.outputs_over(inputs, 1), [&](i64 at) { return dys[at]; });
            auto winner = staged<STAGED_OUTPUTS>(windows.outputs_over(inputs, windows.sharing), [&](i64 at) { return windows.winner(at); });
            inputs.each([&](i64 at) {
                i64 line = columns.over_size(at), plane = rows.over_size(line), y = line - plane * rows.size;
                i64 first_winner = windows.first_winner(plane);
                Wide<T> total = 0;
                rows.each_window_over(y, [&](i64 output_row, unsigned row) {
                    columns.each_window_over(at - line * columns.size, [&](i64 output_column, unsigned column) {
                        i64 output = output_row * columns.outputs + output_column;
                        if (winner(first_winner + output) == row * columns.kernel + column) total += Wide<T>(dy(plane * windows.output_plane() + output));
                    });
                });
                dxs[at] = T(total);
            });
        });
    }
};
SPAN_KERNELS(pool_backward)
