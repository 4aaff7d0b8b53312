//! One step of one sequence on the CPU, apart from its products. The formulas are in `mod.rs`.

use crate::cpu::{Real, Simd, Vector, update, vectorized};

fn parts<A, const N: usize>(gates: &[A]) -> [&[A]; N] {
    let mut parts = gates.chunks(gates.len() / N);
    [(); N].map(|()| parts.next().unwrap_or_default())
}

fn parts_mut<A, const N: usize>(gates: &mut [A]) -> [&mut [A]; N] {
    let mut parts = gates.chunks_mut(gates.len() / N);
    [(); N].map(|()| parts.next().unwrap_or_default())
}

/// y (1 - y) where the sigmoid is y, with one rounding.
#[cfg_attr(optimized, inline(always))]
fn sigmoid_slope<S: Simd, A: Real>(y: Vector<S, A>) -> Vector<S, A> {
    (-y).mul_add(y, y)
}

/// 1 - y² where tanh is y, with one rounding.
#[cfg_attr(optimized, inline(always))]
fn tanh_slope<S: Simd, A: Real>(y: Vector<S, A>) -> Vector<S, A> {
    (-y).mul_add(y, 1.0)
}

/// Replaces a with σ(a + b).
fn open<A: Real>(a: &mut [A], b: &[A]) {
    vectorized!(|simd| {
        update!(simd, [a], |b| ([(a + b).sigmoid_closely()], []));
    });
}

/// Replaces the input's part of the gates with the gates.
pub(super) fn lstm_forward<A: Real>(
    gates: &mut [A],
    b: &[A],
    c: &[A],
    [next_h, next_c]: [&mut [A]; 2],
) {
    let ([i, f, g, o], [b_i, b_f, b_g, b_o]) = (parts_mut(gates), parts(b));
    for (gate, b) in [(&mut *i, b_i), (&mut *f, b_f), (&mut *o, b_o)] {
        open(gate, b);
    }
    vectorized!(|simd| {
        update!(simd, [g], |b_g| ([(g + b_g).tanh_closely()], []));
        update!(simd, [next_h, next_c], |i, f, g, o, c| {
            let next = f.mul_add(c, i * g);
            ([o * next.tanh_closely(), next], [])
        });
    });
}

/// Turns the gradient of c after the step into that before it, and leaves that of h at 0 for its product.
pub(super) fn lstm_backward<A: Real>(
    gates: &[A],
    [c, next_c]: [&[A]; 2],
    [dh, dc]: [&mut [A]; 2],
    da: &mut [A],
) {
    let ([i, f, g, o], [d_i, d_f, d_g, d_o]) = (parts(gates), parts_mut(da));
    vectorized!(|simd| {
        update!(simd, [dh, dc, d_i, d_f, d_g, d_o], |i, f, g, o, c, next_c| {
            let squashed = next_c.tanh_closely();
            let total = (dh * o).mul_add(tanh_slope(squashed), dc);
            let of_i = total * g * sigmoid_slope(i);
            let of_f = total * c * sigmoid_slope(f);
            let of_g = total * i * tanh_slope(g);
            let of_o = dh * squashed * sigmoid_slope(o);
            ([Vector::splat(simd, 0.0), total * f, of_i, of_f, of_g, of_o], [])
        });
    });
}

/// Replaces the input's part of the gates with the gates, and keeps the part of n that comes from h.
pub(super) fn gru_forward<A: Real>(
    gates: &mut [A],
    b: &[A],
    h: &[A],
    [next_h, kept]: [&mut [A]; 2],
) {
    let ([r, z, n], [b_r, b_z, b_n]) = (parts_mut(gates), parts(b));
    open(r, b_r);
    open(z, b_z);
    kept.copy_from_slice(b_n);
    vectorized!(|simd| {
        update!(simd, [n, next_h], |r, z, b_n, h| {
            let n = r.mul_add(b_n, n).tanh_closely();
            ([n, z.mul_add(h - n, n)], [])
        });
    });
}

/// Turns the gradient of h after the step into the part of that before it which passes no product.
pub(super) fn gru_backward<A: Real>(
    gates: &[A],
    [h, b_n]: [&[A]; 2],
    dh: &mut [A],
    [da, db]: [&mut [A]; 2],
) {
    let ([r, z, n], [d_r, d_z, d_n], [db_r, db_z, db_n]) =
        (parts(gates), parts_mut(da), parts_mut(db));
    vectorized!(|simd| {
        update!(simd, [dh, d_r, d_z, d_n, db_n], |r, z, n, h, b_n| {
            let of_n = dh * (1.0 - z) * tanh_slope(n);
            let of_z = dh * (h - n) * sigmoid_slope(z);
            ([dh * z, of_n * b_n * sigmoid_slope(r), of_z, of_n, of_n * r], [])
        });
    });
    db_r.copy_from_slice(d_r);
    db_z.copy_from_slice(d_z);
}
